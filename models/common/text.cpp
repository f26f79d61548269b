#include "models/common/text.h"

#include <array>

namespace braid::models {
namespace {

constexpr std::array<std::pair<std::string_view, Activation>, 5> named_activations = {
    {{"gelu_new", Activation::gelu_new},
     {"gelu", Activation::gelu},
     {"relu", Activation::relu},
     {"swiglu", Activation::swiglu},
     {"geglu", Activation::geglu}}};

}  // namespace

std::vector<std::string> activation_names() {
  std::vector<std::string> names;
  names.reserve(named_activations.size());
  for (const auto& [name, activation] : named_activations) {
    names.emplace_back(name);
  }
  return names;
}

Activation activation_named(std::string_view name) {
  for (const auto& [known, activation] : named_activations) {
    if (known == name) {
      return activation;
    }
  }
  throw failure("there is no activation function \"{}\"", name);
}

TransformerConfig standard_layer(const ModelConfig& config) {
  return {.attention = {.hidden = config.hidden,
                        .heads = config.heads,
                        .kv_heads = config.kv_heads,
                        .head_size = config.head_size,
                        .dropout = config.attention_dropout},
          .norm = {.epsilon = config.norm_eps},
          .mlp = config.mlp,
          .activation = activation_named(config.activation),
          .dropout = config.dropout};
}

TokenTable::TokenTable(Model& model, const ModelConfig& config, const TokenTableOptions& options)
    : vocab_(config.vocab),
      width_(options.width > 0 ? options.width : config.hidden),
      is_tied_(config.tie_embeddings == true),
      options_{.deviation = options.deviation, .frozen_row = config.pad_token} {
  if (options.is_shared || is_tied_) {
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

}  // namespace braid::models
