// Cross-entropy, summed over all targets as an fp64 scalar.
#pragma once

#include "parallel/nn/layers/linear.h"

namespace braid {

/// A target that adds nothing to the loss, as at padding.
inline constexpr int64_t no_target = -1;

/// Of the logits that `output` makes of `x`. Each tensor rank has only its range of the `vocab` classes.
at::Tensor vocabulary_loss(const ColumnLinear& output, const at::Tensor& x, const at::Tensor& targets,
                           int64_t vocab, const Context& context);

/// The same, as all that a model's last block returns. It may compute the loss within backward, in the pass
/// that makes the gradient, and until then the loss reads zero. Under selective recompute it works through
/// the tokens in parts, so that only one part's logits exist at a time.
Values predict_tokens(const ColumnLinear& output, const at::Tensor& x, const at::Tensor& targets,
                      int64_t vocab, const Context& context);

/// Of whole logits, whose last dimension counts the classes. It gives `loss_value` and `hits_value`.
Values classify(const at::Tensor& logits, const at::Tensor& targets, const Context& context);

}  // namespace braid
