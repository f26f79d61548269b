#include "models/transformer.h"

namespace braid {
namespace {

Features mlp_features(const TransformerConfig& config) { return {config.mlp, 1, "MLP feature"}; }

std::vector<ColumnLinear::Output> mlp_inputs(const TransformerConfig& config) {
  const Features features = mlp_features(config);
  if (config.activation == Activation::swiglu) return {{"gate", features}, {"up", features}};
  return {{"up", features}};
}

}  // namespace

TransformerLayer::TransformerLayer(const Scope& scope, const TransformerConfig& config)
    : activation_(config.activation),
      attention_norm_(scope / "attention_norm", config.attention.hidden, config.norm),
      attention_(scope / "attention", config.attention, config.input, config.output),
      attention_dropout_(scope / "attention_dropout", config.attention.dropout),
      mlp_norm_(scope / "mlp_norm", config.attention.hidden, config.norm),
      up_(scope / "mlp", config.attention.hidden, mlp_inputs(config), config.input),
      down_(scope / "mlp" / "down", mlp_features(config), config.attention.hidden, config.output),
      mlp_dropout_(scope / "mlp_dropout", config.attention.dropout) {}

Values TransformerLayer::forward(const Values& inputs, const Context& context) const {
  at::Tensor x = inputs.at("hidden");
  x = attention_dropout_.add_to(x, attention_(attention_norm_(x, context), context), context);
  x = mlp_dropout_.add_to(x, mlp(mlp_norm_(x, context), context), context);
  return {{"hidden", x}};
}

at::Tensor TransformerLayer::mlp(const at::Tensor& x, const Context& context) const {
  const at::Tensor wide = up_(x, context);
  return down_(activation_ == Activation::swiglu ? swiglu(wide, context) : gelu(wide, context), context);
}

}  // namespace braid
