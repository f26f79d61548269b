// Cross-entropy, summed over all targets as an fp64 scalar.
#pragma once

#include "parallel/nn/layers/linear.h"

namespace braid {

/// A target that adds nothing to the loss, as at padding or under the loss mask. It is PyTorch's
/// `ignore_index`.
inline constexpr int64_t no_target = -1;

/// The tokens that a loss chooses among. A plain number stands for that many, with no cap.
struct OutputVocabulary {
  OutputVocabulary(int64_t tokens, double cap = 0) : size(tokens), soft_cap(cap) {}

  int64_t size;
  double soft_cap;  ///< If over 0, a logit z becomes cap × tanh(z / cap).
};

/// The vocabulary-parallel loss of the logits `output(x)`. Each tensor rank has only its range of `vocab`.
at::Tensor vocabulary_loss(const ColumnLinear& output, const at::Tensor& x, const at::Tensor& targets,
                           OutputVocabulary vocab, const Context& context);

/// A layer's input, its targets and its context, cut down to the positions that have a target.
struct TargetPositions {
  at::Tensor x;
  at::Tensor targets;
  Context context;
};

/// It cuts nothing unless the samples are packed, and nothing a second time.
TargetPositions at_target_positions(const at::Tensor& x, const at::Tensor& targets, const Context& context);

/// The log-probability of each packed sequence's targets, in fp64. Context ranks all get the whole
/// sequences'.
at::Tensor sequence_log_probabilities(const ColumnLinear& output, const TargetPositions& input,
                                      OutputVocabulary vocab);

/// `vocabulary_loss`, as the entire result of a model's last block, or DPO's loss if the job trains on pairs.
/// It may compute the loss within backward, in the pass that computes the gradient, and until then the loss
/// reads zero. Under selective recompute it works through the tokens in chunks, so that only one chunk's
/// logits exist at a time.
Values predict_tokens(const ColumnLinear& output, const at::Tensor& x, const at::Tensor& targets,
                      OutputVocabulary vocab, const Context& context);

/// The loss of unsharded logits, whose last dimension counts the classes. It returns `loss_value` and
/// `hits_value`.
Values classify(const at::Tensor& logits, const at::Tensor& targets, const Context& context);

}  // namespace braid
