#include "parallel/nn/layers/mlp.h"

namespace braid {
namespace {

Features mlp_features(const TransformerMlpConfig& config) {
  return aligned_features(config.features, "MLP feature");
}

std::vector<ColumnLinear::Output> up_projections(const TransformerMlpConfig& config) {
  const Features features = mlp_features(config);
  if (is_gated(config.activation)) {
    return {{"gate", features}, {"up", features}};
  }
  return {{"up", features}};
}

}  // namespace

TransformerMlp::TransformerMlp(const Scope& scope, const TransformerMlpConfig& config)
    : activation_(config.activation),
      up_(scope, config.hidden, up_projections(config), config.up),
      dropout_(scope / "dropout", config.dropout, mlp_features(config)),
      down_(scope / "down", mlp_features(config), config.hidden, config.down) {}

at::Tensor TransformerMlp::operator()(const at::Tensor& x, const Context& context) const {
  return down_(dropout_(activate(activation_, up_, x, context), context), context);
}

}  // namespace braid
