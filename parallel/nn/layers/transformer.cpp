#include "parallel/nn/layers/transformer.h"

namespace braid {
namespace {

using at::Tensor;

Sublayer standard_attention(const Scope& scope, const TransformerConfig& config) {
  return SelfAttention(scope, config.attention);
}

Sublayer standard_mlp(const Scope& scope, const TransformerConfig& config) {
  return TransformerMlp(scope, config.mlp_config());
}

}  // namespace

TransformerMlpConfig TransformerConfig::mlp_config() const {
  return {.hidden = attention.hidden,
          .features = mlp,
          .activation = activation,
          .up = up,
          .down = down,
          .dropout = mlp_dropout};
}

TransformerLayer::Residual::Residual(const Scope& scope, const std::string& name,
                                     const TransformerConfig& config)
    : norm(scope / (name + "_norm"), config.attention.hidden, config.norm),
      multiplier(config.residual_multiplier),
      dropout(scope / (name + "_dropout"), config.dropout) {
  if (config.norms_outputs) {
    output_norm.emplace(scope / (name + "_output_norm"), config.attention.hidden, config.norm);
  }
}

Tensor TransformerLayer::Residual::branch(const Tensor& x, const Values& inputs,
                                          const Context& context) const {
  Tensor y = sublayer(x, inputs, context);
  if (output_norm) {
    y = (*output_norm)(y, context);
  }
  return multiplier != 1 ? scale(y, multiplier, context) : y;
}

TransformerLayer::TransformerLayer(const Scope& scope, const TransformerConfig& config)
    : post_norm_(config.post_norm), reads_memory_(config.reads_memory) {
  add_residual(scope, "attention", config,
               config.make_attention ? config.make_attention : standard_attention);
  add_residual(scope, "mlp", config, config.make_mlp ? config.make_mlp : standard_mlp);
  if (reads_memory_) {
    // Its parameters come last, but it runs before the MLP.
    Residual cross(scope, "cross", config);
    cross.sublayer = [attention = CrossAttention(scope / "cross", config.attention)](
                         const Tensor& x, const Values& inputs, const Context& context) {
      return attention(x, inputs.at(memory_value), context);
    };
    residuals_.insert(residuals_.end() - 1, std::move(cross));
  }
}

void TransformerLayer::add_residual(const Scope& scope, const std::string& name,
                                    const TransformerConfig& config, const SublayerFactory& make) {
  Residual& residual = residuals_.emplace_back(scope, name, config);
  residual.sublayer = [sublayer = make(scope / name, config)](const Tensor& x, const Values& /*inputs*/,
                                                              const Context& context) {
    return sublayer(x, context);
  };
}

std::vector<std::string> TransformerLayer::inputs() const {
  if (reads_memory_) {
    return {hidden_value, memory_value};
  }
  return {hidden_value};
}

Values TransformerLayer::forward(const Values& inputs, const Context& context) const {
  return {
      {hidden_value, post_norm_ ? forward_post_norm(inputs, context) : forward_pre_norm(inputs, context)}};
}

// Each residual sum is fused with the next sublayer's norm.
Tensor TransformerLayer::forward_pre_norm(const Values& inputs, const Context& context) const {
  NormedStream now = residuals_.front().norm.branch_from(inputs.at(hidden_value), context);
  for (size_t next = 1; next < residuals_.size(); ++next) {
    const Residual& residual = residuals_[next - 1];
    const Tensor output = residual.branch(std::exchange(now.normed, {}), inputs, context);
    now = residuals_[next].norm.branch_from_sum(now.stream, output, residual.dropout, context);
  }
  const Residual& last = residuals_.back();
  return last.dropout.add_to(now.stream, last.branch(now.normed, inputs, context), context);
}

Tensor TransformerLayer::forward_post_norm(const Values& inputs, const Context& context) const {
  Tensor x = inputs.at(hidden_value);
  for (const Residual& residual : residuals_) {
    x = residual.norm.branch_from_sum(x, residual.branch(x, inputs, context), residual.dropout, context)
            .normed;
  }
  return x;
}

}  // namespace braid
