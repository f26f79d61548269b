// The layers at the two ends of a text model. Tensor ranks each take a range of the vocabulary.
#pragma once

#include "parallel/layers/linear.h"

namespace braid {

inline Features vocabulary_features(int64_t vocab) { return {vocab, 1, "vocabulary token"}; }

/// Looks token ids up. The data source has refused any id outside the vocabulary.
class TokenEmbedding {
 public:
  TokenEmbedding(const Scope& scope, int64_t vocab, int64_t hidden, float deviation);
  at::Tensor operator()(const at::Tensor& tokens, const Context& context) const;

  /// The table, for an output layer that is tied to it.
  ParameterRef weight() const { return weight_; }

 private:
  int64_t vocab_;
  ParameterRef weight_;
};

/// Adds a learned vector to each position.
class PositionEmbedding {
 public:
  PositionEmbedding(const Scope& scope, int64_t positions, int64_t hidden, float deviation);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  ParameterRef weight_;
};

/// The cross-entropy summed over all positions, as an fp64 scalar. `logits` is this rank's range of a
/// vocabulary of `vocab` tokens; backward overwrites it with its gradient.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets, int64_t vocab,
                         const Context& context);

}  // namespace braid
