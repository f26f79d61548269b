#include "parallel/layers/transformer.h"

namespace braid {
namespace {

using at::Tensor;

Features mlp_features(const TransformerConfig& config) { return {config.mlp, 1, "MLP feature"}; }

std::vector<ColumnLinear::Output> mlp_inputs(const TransformerConfig& config) {
  const Features features = mlp_features(config);
  if (is_gated(config.activation)) return {{"gate", features}, {"up", features}};
  return {{"up", features}};
}

}  // namespace

TransformerLayer::Residual::Residual(const Scope& scope, const std::string& branch,
                                     const TransformerConfig& config)
    : post_norm_(config.post_norm),
      norm_(scope / (branch + "_norm"), config.attention.hidden, config.norm),
      dropout_(scope / (branch + "_dropout"), config.dropout) {}

Tensor TransformerLayer::Residual::operator()(const Tensor& x,
                                              const std::function<Tensor(const Tensor&)>& branch,
                                              const Context& context) const {
  if (post_norm_) return norm_(dropout_.add_to(x, branch(x), context), context);
  return dropout_.add_to(x, branch(norm_(x, context)), context);
}

TransformerLayer::TransformerLayer(const Scope& scope, const TransformerConfig& config)
    : activation_(config.activation),
      around_attention_(scope, "attention", config),
      attention_(scope / "attention", config.attention),
      around_mlp_(scope, "mlp", config),
      up_(scope / "mlp", config.attention.hidden, mlp_inputs(config), config.up),
      mlp_dropout_(scope / "mlp" / "dropout", config.mlp_dropout, mlp_features(config)),
      down_(scope / "mlp" / "down", mlp_features(config), config.attention.hidden, config.down) {
  if (config.reads_memory) cross_ = {{scope, "cross", config}, {scope / "cross", config.attention}};
}

std::vector<std::string> TransformerLayer::inputs() const {
  if (cross_) return {stream_value, "memory"};
  return {stream_value};
}

Values TransformerLayer::forward(const Values& inputs, const Context& context) const {
  const auto attend = [&](const Tensor& x) { return attention_(x, context); };
  const auto mlp = [&](const Tensor& x) {
    return down_(mlp_dropout_(activate(activation_, up_(x, context), context), context), context);
  };
  Tensor hidden = around_attention_(inputs.at(stream_value), attend, context);
  if (cross_) {
    const auto recall = [&, &cross = cross_->attention](const Tensor& x) {
      return cross(x, inputs.at("memory"), context);
    };
    hidden = cross_->residual(hidden, recall, context);
  }
  return {{stream_value, around_mlp_(hidden, mlp, context)}};
}

}  // namespace braid
