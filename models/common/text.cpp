#include "models/common/text.h"

#include <algorithm>

namespace braid {

TransformerConfig usual_layer(const ModelConfig& config) {
  return {.attention = {.hidden = config.hidden,
                        .heads = config.heads,
                        .kv_heads = config.kv_heads,
                        .head_size = config.head_size,
                        .dropout = config.attention_dropout},
          .norm = {.epsilon = config.norm_eps},
          .post_norm = config.post_norm == true,
          .mlp = config.mlp,
          .activation = static_cast<Activation>(std::ranges::find(activation_names, config.activation) -
                                                activation_names.begin()),
          .dropout = config.dropout};
}

TokenTable::TokenTable(Model& model, const ModelConfig& config, bool is_shared, float deviation)
    : vocab_(config.vocab),
      width_(config.embedding_size),
      is_tied_(config.tie_embeddings == true),
      options_{.deviation = deviation, .frozen_row = config.pad_token} {
  if (is_shared || is_tied_) {
    shared_.emplace(model.shared_scope("embedding.tokens"), vocab_, width_, options_);
  }
}

TokenEmbedding TokenTable::embedding(const Scope& block) const {
  return shared_ ? *shared_ : TokenEmbedding(block / "tokens", vocab_, width_, options_);
}

ColumnLinear TokenTable::output(const Scope& block, bool has_bias) const {
  const Features classes = vocabulary_features(vocab_);
  if (!is_tied_ || !shared_) {
    return {block, width_, {{"output", classes}}, {.bias = has_bias}};
  }
  if (!has_bias) {
    return ColumnLinear(shared_->weight());
  }
  return ColumnLinear(shared_->weight(),
                      (block / "output").parameter("bias", {vocab_}, {}, classes.split_along(0)));
}

}  // namespace braid
