// What every text family is written with: its standard layer, and its table of token embeddings.
#pragma once

#include "models/common/shared_keys.h"
#include "models/families.h"
#include "models/hugging_face/config_mapper.h"
#include "models/hugging_face/names.h"
#include "parallel/nn/layers/loss.h"
#include "parallel/nn/layers/transformer.h"
#include "parallel/nn/layers/vocabulary.h"

namespace braid::models {

/// The values that `model.activation` may take.
std::vector<std::string> activation_names();
Activation activation_named(std::string_view name);

/// GPT-2's layer, in the sizes of a completed config: causal and pre-norm, with LayerNorm and biases. A
/// family changes what it does differently.
TransformerConfig standard_layer(const ModelConfig& config);

/// A field with a token for each of up to `length` positions. Samples are packed, so none of it is padding.
inline FieldSpec sequence_field(int64_t length, Stream stream = Stream::input) {
  return {.shape = {length}, .stream = stream};
}

struct TokenTableOptions {
  int64_t width = 0;       ///< Zero for `hidden`.
  bool is_shared = false;  ///< Several blocks look tokens up in it.
  float deviation = 0.02F;
};

/// The token embeddings. If several blocks use them, as when they are tied, they have a bucket of their own.
class TokenTable {
 public:
  TokenTable(Model& model, const ModelConfig& config, const TokenTableOptions& options = {});

  int64_t width() const { return width_; }
  /// The layer in which the block of this scope looks tokens up.
  TokenEmbedding embedding(const Scope& block) const;
  /// The layer that computes that block's logits: the table if it is tied, and otherwise a new one.
  ColumnLinear output(const Scope& block, bool has_bias = false) const;

 private:
  int64_t vocab_;
  int64_t width_;
  bool is_tied_;
  EmbeddingOptions options_;
  std::optional<TokenEmbedding> shared_;
};

}  // namespace braid::models
