// The loss of direct preference optimization (DPO).
#pragma once

#include "parallel/nn/block.h"

namespace braid {

/// The field with the reference model's `log_probabilities_value`. Without it, they count as zero.
inline constexpr const char* reference_field = "reference_log_probabilities";

/// `log_probabilities` are those of each pair's chosen answer and then its rejected one. It returns them, and
/// the sums over the pairs of the loss, "reward_margin" and "reward_accuracy".
Values preference_loss(const at::Tensor& log_probabilities, double beta, const Context& context);

}  // namespace braid
