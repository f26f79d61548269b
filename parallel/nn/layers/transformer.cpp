#include "parallel/nn/layers/transformer.h"

namespace braid {
namespace {

using at::Tensor;

Features mlp_features(const TransformerConfig& config) { return aligned_features(config.mlp, "MLP feature"); }

std::vector<ColumnLinear::Output> mlp_inputs(const TransformerConfig& config) {
  const Features features = mlp_features(config);
  if (is_gated(config.activation)) {
    return {{"gate", features}, {"up", features}};
  }
  return {{"up", features}};
}

}  // namespace

TransformerLayer::Residual::Residual(const Scope& scope, const std::string& branch,
                                     const TransformerConfig& config)
    : norm(scope / (branch + "_norm"), config.attention.hidden, config.norm),
      dropout(scope / (branch + "_dropout"), config.dropout) {}

TransformerLayer::TransformerLayer(const Scope& scope, const TransformerConfig& config)
    : post_norm_(config.post_norm),
      activation_(config.activation),
      around_attention_(scope, "attention", config),
      attention_(scope / "attention", config.attention),
      around_mlp_(scope, "mlp", config),
      up_(scope / "mlp", config.attention.hidden, mlp_inputs(config), config.up),
      mlp_dropout_(scope / "mlp" / "dropout", config.mlp_dropout, mlp_features(config)),
      down_(scope / "mlp" / "down", mlp_features(config), config.attention.hidden, config.down) {
  if (config.reads_memory) {
    cross_ = {{scope, "cross", config}, {scope / "cross", config.attention}};
  }
}

std::vector<std::string> TransformerLayer::inputs() const {
  if (cross_) {
    return {stream_value, "memory"};
  }
  return {stream_value};
}

Values TransformerLayer::forward(const Values& inputs, const Context& context) const {
  const auto attend = [&](const Tensor& x) { return attention_(x, context); };
  const auto mlp = [&](const Tensor& x) {
    return down_(mlp_dropout_(activate(activation_, up_, x, context), context), context);
  };
  std::vector<Branch> branches{{&around_attention_, attend}};
  if (cross_) {
    const auto recall = [&, &cross = cross_->attention](const Tensor& x) {
      return cross(x, inputs.at("memory"), context);
    };
    branches.push_back({&cross_->residual, recall});
  }
  branches.push_back({&around_mlp_, mlp});
  const Tensor& x = inputs.at(stream_value);
  return {{stream_value,
           post_norm_ ? with_norms_after(branches, x, context) : with_norms_before(branches, x, context)}};
}

// Each branch's sum is made together with the next one's norm.
Tensor TransformerLayer::with_norms_before(const std::vector<Branch>& branches, const Tensor& x,
                                           const Context& context) {
  NormedStream now = branches.front().around->norm.branch_from(x, context);
  for (size_t next = 1; next < branches.size(); ++next) {
    const auto& [around, run] = branches[next - 1];
    const Tensor output = run(std::exchange(now.normed, {}));
    now = branches[next].around->norm.branch_from_sum(now.stream, output, around->dropout, context);
  }
  return branches.back().around->dropout.add_to(now.stream, branches.back().run(now.normed), context);
}

Tensor TransformerLayer::with_norms_after(const std::vector<Branch>& branches, Tensor x,
                                          const Context& context) {
  for (const auto& [around, run] : branches) {
    x = around->norm.branch_from_sum(x, run(x), around->dropout, context).normed;
  }
  return x;
}

}  // namespace braid
