#include "parallel/layers/attention.h"

#include <ATen/ops/arange.h>

#include <cmath>

#include "parallel/autograd.h"
#include "parallel/trace.h"

namespace braid {
namespace {

using at::Tensor;

Features query_features(const AttentionConfig& config) {
  return {config.kv_heads, config.hidden / config.kv_heads,
          config.kv_heads == config.heads ? "head" : "key/value head"};
}

Features key_features(const AttentionConfig& config) {
  return {config.kv_heads, config.hidden / config.heads, query_features(config).unit};
}

// Applies rotary positions in place, or undoes them if `direction` is -1.
void turn(const Tensor& qkv, double base, int direction, const AttentionOptions& options,
          const Kernels& kernels) {
  const auto exact = qkv.options().dtype(at::kDouble);
  const double decay = -2 * std::log(base) / static_cast<double>(options.head_size);
  const Tensor frequencies = at::arange(options.head_size / 2, exact).mul_(decay).exp_().mul_(direction);
  const Tensor angles = at::arange(qkv.size(1), exact).outer(frequencies);
  kernels.rotate(qkv, angles.cos().to(wide_type(qkv)), angles.sin().to(wide_type(qkv)), options);
}

}  // namespace

SelfAttention::SelfAttention(const Scope& scope, const AttentionConfig& config, LinearOptions input,
                             LinearOptions output)
    : config_(config),
      site_(scope.name()),
      qkv_(scope, config.hidden,
           {{"q", query_features(config)}, {"k", key_features(config)}, {"v", key_features(config)}}, input),
      out_(scope / "out", query_features(config), config.hidden, output) {}

Tensor SelfAttention::operator()(const Tensor& x, const Context& context) const {
  return out_(attend(qkv_(x, context), context), context);
}

Tensor SelfAttention::attend(const Tensor& qkv, const Context& context) const {
  const Range kv_heads = split(config_.kv_heads, context.tensor);
  const int64_t group = config_.heads / config_.kv_heads;
  AttentionOptions options{kv_heads.size() * group, kv_heads.size(), config_.hidden / config_.heads,
                           context.dropout(config_.dropout, site_)};
  options.dropout.first_head = kv_heads.begin * group;

  const Kernels* kernels = context.kernels;
  if (Trace* trace = context.trace) {
    const Shape shape{qkv.size(0), qkv.size(1), options.heads * options.head_size};
    const AttentionBytes bytes = kernels->attention_bytes(qkv, options);
    return trace->note(
        {.inputs = {qkv},
         .output = shape,
         .saves_inputs = true,
         .flops = 2.0 * static_cast<double>(element_count(shape) * qkv.size(1)),  // The causal half.
         .scores = static_cast<double>(qkv.size(0) * options.heads) * std::pow(qkv.size(1), 2),
         .saved_bytes = bytes.saved,
         .scratch_bytes = bytes.scratch});
  }

  const std::optional<double> base = config_.rotary_base;
  const Tensor input = untracked(qkv);
  if (base) turn(input, *base, 1, options, *kernels);
  const Attention attention = kernels->attention(input, options);
  return with_backward({qkv}, attention.output, [=, backward = attention.backward](const Tensor& dy) {
    const Tensor dqkv = backward(dy);
    if (base) turn(dqkv, *base, -1, options, *kernels);
    return std::vector{dqkv};
  });
}

}  // namespace braid
