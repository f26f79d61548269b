// The token and position embeddings of a text model.
#pragma once

#include "parallel/nn/layers/linear.h"

namespace braid {

inline Features vocabulary_features(int64_t vocab) { return aligned_features(vocab, "vocabulary token"); }

struct EmbeddingOptions {
  float deviation = 0.02F;
  int64_t frozen_row = -1;  ///< Looking it up adds nothing to its gradient, as with PyTorch's `padding_idx`.
  bool is_divided = true;   ///< Each tensor rank takes a range of the rows.
};

/// Looks ids up. The data must have none outside the table.
class TokenEmbedding {
 public:
  TokenEmbedding(const Scope& scope, int64_t vocab, int64_t hidden, EmbeddingOptions options = {});
  /// Uses a table that is declared elsewhere. See `EmbeddingOptions::frozen_row`.
  TokenEmbedding(ParameterRef weight, int64_t frozen_row) : frozen_row_(frozen_row), weight_(weight) {}

  at::Tensor operator()(const at::Tensor& tokens, const Context& context) const;

  /// The table, for an output layer that is tied to it.
  ParameterRef weight() const { return weight_; }

 private:
  int64_t frozen_row_;
  ParameterRef weight_;
};

/// Adds a learned vector to each position. The table starts with `unused` rows.
class PositionEmbedding {
 public:
  PositionEmbedding(const Scope& scope, int64_t positions, int64_t hidden, float deviation = 0.02F,
                    int64_t unused = 0);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  int64_t unused_;
  ParameterRef weight_;
};

}  // namespace braid
