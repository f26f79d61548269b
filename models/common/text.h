// What the text families have in common.
#pragma once

#include "models/families.h"
#include "parallel/nn/layers/loss.h"
#include "parallel/nn/layers/transformer.h"
#include "parallel/nn/layers/vocabulary.h"

namespace braid {

/// The layer of a completed config: causal and pre-norm, with LayerNorm and biases, until a family says
/// otherwise.
TransformerConfig usual_layer(const ModelConfig& config);

/// The table of token vectors. If several blocks use it, it has a bucket of its own.
class TokenTable {
 public:
  TokenTable(Model& model, const ModelConfig& config, bool is_shared, float deviation = 0.02F);

  /// For the block whose scope this is to look tokens up in.
  TokenEmbedding embedding(const Scope& block) const;
  /// The layer that makes that block's logits: the table if it is tied, and otherwise one of its own.
  ColumnLinear output(const Scope& block, bool has_bias = false) const;

 private:
  int64_t vocab_;
  int64_t width_;
  bool is_tied_;
  EmbeddingOptions options_;
  std::optional<TokenEmbedding> shared_;
};

}  // namespace braid
