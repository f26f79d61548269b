// What a mixture of experts costs, for the planner: the time of even routing, and the memory of the worst.
#pragma once

#include "parallel/nn/layers/experts.h"

namespace braid {

/// Records the layer in the context's trace, and returns a placeholder for its output.
at::Tensor record_experts(const MixtureOfExperts::Declaration& layer, const at::Tensor& x,
                          const Context& context);

}  // namespace braid
