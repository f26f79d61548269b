#include "parallel/nn/layers/attention.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/context_parallel.h"
#include "parallel/nn/layers/key_value_cache.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

AttentionConfig with_attention_defaults(AttentionConfig config, bool has_memory) {
  if (config.kv_heads == 0) {
    config.kv_heads = config.heads;
  }
  if (config.heads < 1 || config.heads % config.kv_heads != 0) {
    throw bad_input("attention has {} heads, which {} key/value heads do not divide", config.heads,
                    config.kv_heads);
  }
  if (config.head_size == 0) {
    config.head_size = config.hidden / config.heads;
  }
  if (config.rotary) {
    check_rotary(*config.rotary, config.head_size);
  }
  if (!has_memory) {
    return config;
  }
  config.causal = false;
  config.rotary.reset();
  config.bias.reset();
  return config;
}

Features query_features(const AttentionConfig& config) {
  return {config.kv_heads, config.heads / config.kv_heads * config.head_size,
          config.kv_heads == config.heads ? "head" : "key/value head"};
}

Features key_features(const AttentionConfig& config) {
  return {config.kv_heads, config.head_size, query_features(config).unit};
}

Operation cost_of(const Tensor& qkv, const kernels::AttentionOptions& options,
                  const kernels::Kernels& kernels) {
  const kernels::AttentionBytes bytes = kernels.attention_bytes(qkv, options);
  Operation operation{.inputs = {qkv, options.memory},
                      .output = {qkv.size(0), qkv.size(1), options.heads * options.head_size},
                      .saves_inputs = true,
                      .saved_bytes = bytes.saved,
                      .scratch_bytes = bytes.scratch};
  const auto add = [&](int64_t queries, int64_t key_count) {
    const auto keys = static_cast<double>(key_count);
    const double window = options.window > 0 ? std::min(static_cast<double>(options.window), keys) : keys;
    const double seen = options.causal ? window - window * window / (2 * keys) : keys;
    operation.flops += 4 * static_cast<double>(queries * options.heads * options.head_size) * seen;
    operation.scores += static_cast<double>(queries * options.heads) * keys;
  };
  if (options.sequences == nullptr) {
    add(qkv.size(0) * qkv.size(1), options.keys(qkv));
    return operation;
  }
  for (int64_t index = 0; index < options.sequences->count(); ++index) {
    add((*options.sequences)[index].size(), options.key_sequences()[index].size());
  }
  return operation;
}

LocalHeads local_heads(const AttentionConfig& config, Share tensor) {
  const Range kv_heads = split(config.kv_heads, tensor);
  const int64_t group = config.heads / config.kv_heads;
  return {.queries = {kv_heads.begin * group, kv_heads.end * group}, .kv_heads = kv_heads.size()};
}

// For each of `heads`, its term at each distance within a sequence like `x`.
Tensor alibi_bias(const std::vector<double>& slopes, Range heads, const std::string& site, const Tensor& x,
                  const Context& context) {
  const PackedRow* row = context.packed_row();
  const int64_t length = row != nullptr ? row->sequences.longest : x.size(1);
  if (context.trace != nullptr) {
    return context.trace->record({.output = {heads.size(), 2 * length - 1}});
  }
  const auto upload = [&] { return to_device(at::tensor(slopes, at::kDouble), x.device()); };
  const Tensor own = constant("slopes " + site, upload, context.constants).slice(0, heads.begin, heads.end);
  return own.outer(at::arange(1 - length, length, own.options())).to(kernels::wide_type(x));
}

}  // namespace

Tensor attend(const Tensor& qkv, const Tensor& memory, const AttentionConfig& config, LocalHeads heads,
              const std::string& site, const Context& context) {
  if (context.context_part.parts > 1) {
    const auto attend_whole = [&](const Tensor& gathered, LocalHeads own, const Context& whole) {
      return attend(gathered, memory, config, own, site, whole);
    };
    return attend_across_context(qkv, heads, config.head_size, attend_whole, context);
  }
  const Tensor bias = config.bias ? (*config.bias)(qkv, config.causal, context) : Tensor();
  kernels::AttentionOptions options{.heads = heads.queries.size(),
                                    .kv_heads = heads.kv_heads,
                                    .head_size = config.head_size,
                                    .dropout = dropout_mask(config.dropout, site, context),
                                    .causal = config.causal,
                                    .window = config.causal ? config.window : 0,
                                    .scales = config.scales,
                                    .memory = context.trace != nullptr ? memory : operand(memory),
                                    .bias = operand(bias),
                                    .multiplier = config.score_multiplier,
                                    .soft_cap = config.soft_cap};
  options.dropout.first_head = heads.queries.begin;
  if (!config.slopes.empty()) {
    options.bias = operand(alibi_bias(config.slopes, heads.queries, site, qkv, context));
    options.is_bias_constant = true;
  }
  if (const Packing* packing = context.packing) {
    options.sequences = &(*packing)[context.stream].sequences;
    options.memory_sequences = &(*packing)[Stream::input].sequences;
  } else if (!config.causal && !config.length_field.empty()) {
    options.key_counts = context.field(config.length_field);
  }
  const kernels::Kernels* kernels = context.kernels;
  if (CostTracer* trace = context.trace) {
    if (qkv.dim() != 3) {
      throw bad_input("{} needs a sequence of rows for each sample", site);
    }
    if (config.dropout > 0) {
      trace->use_once(site);
    }
    return trace->record(cost_of(qkv, options, *kernels));
  }

  if (options.key_counts.defined()) {
    options.key_counts = options.key_counts.clamp(1, options.keys(qkv));
  }
  const Tensor input = operand(qkv);
  const Tensor table =
      config.rotary ? rotary_table(*config.rotary, config.head_size, input, context) : Tensor();
  if (table.defined()) {
    kernels->rotate(input, table[0], table[1], options);
  }
  if (context.cache != nullptr) {
    return context.cache->attend(site, input, options, *kernels);
  }
  const kernels::Attention attention = kernels->attention(input, options);
  return with_backward({qkv, memory, bias}, attention.output,
                       [=, backward = attention.backward](const Tensor& dy) {
                         const kernels::AttentionGradients gradients = backward(dy);
                         if (table.defined()) {
                           kernels->rotate(gradients.qkv, table[0], table[2], options);
                         }
                         return std::vector{gradients.qkv, gradients.memory, gradients.bias};
                       });
}

RelativeBias::RelativeBias(const Scope& scope, int64_t heads, int64_t buckets, int64_t max_distance,
                           float deviation)
    : buckets_(buckets),
      max_distance_(max_distance),
      weight_(
          scope.parameter("weight", {buckets, heads}, {.deviation = deviation}, TensorSplit{1, 1, "head"})) {}

Tensor RelativeBias::operator()(const Tensor& x, bool causal, const Context& context) const {
  const PackedRow* row = context.packed_row();
  const int64_t length = row != nullptr ? row->sequences.longest : x.size(1);
  if (CostTracer* trace = context.trace) {
    return trace->record(
        {.output = {context.parameters->shape(weight_).back(), 2 * length - 1}, .weight = weight_});
  }
  // Without the causal mask, keys that come later have the second half of the buckets.
  const auto count = static_cast<double>(causal ? buckets_ : buckets_ / 2);
  const double near = std::floor(count / 2);
  const Tensor ahead = at::arange(1 - length, length, x.options().dtype(at::kDouble));
  const Tensor distances = ahead.abs();
  const double steps = (count - near) / std::log(static_cast<double>(max_distance_) / near);
  constexpr double rounding_margin = 1e-9;  // Powers of two lie exactly on borders.
  const Tensor far =
      distances.div(near).log_().mul_(steps).add_(near + rounding_margin).floor_().clamp_max_(count - 1);
  const Tensor rows =
      at::where(distances.lt(near), distances, far).add_(ahead.gt(0), causal ? 0 : count).to(at::kLong);

  const Tensor values = context.parameters->weight(weight_).index_select(0, rows).t();
  return with_backward({}, values.to(kernels::wide_type(x)).contiguous(), [=, *this](const Tensor& dy) {
    context.parameters->gradient(weight_).index_add_(0, rows, dy.t());
    return std::vector<Tensor>();
  });
}

SelfAttention::SelfAttention(const Scope& scope, const AttentionConfig& config)
    : config_(with_attention_defaults(config, /*has_memory=*/false)),
      site_(scope.name()),
      qkv_(scope, config.hidden,
           {{"q", query_features(config_), config.query_gain},
            {"k", key_features(config_)},
            {"v", key_features(config_)}},
           config.input),
      out_(scope / "out", query_features(config_), config.hidden, config.output) {
  if (config.head_norm) {
    head_norm_.emplace(scope, config_.heads, config_.kv_heads, config_.head_size, *config.head_norm);
  }
}

Tensor SelfAttention::operator()(const Tensor& x, const Context& context) const {
  Tensor qkv = qkv_(x, context);
  if (head_norm_) {
    qkv = (*head_norm_)(qkv, context);
  }
  return out_(attend(qkv, {}, config_, local_heads(config_, context.tensor), site_, context), context);
}

CrossAttention::CrossAttention(const Scope& scope, const AttentionConfig& config)
    : config_(with_attention_defaults(config, /*has_memory=*/true)),
      site_(scope.name()),
      q_(scope, config.hidden, {{"q", query_features(config_), config.query_gain}}, config.input),
      kv_(scope, config.hidden, {{"k", key_features(config_)}, {"v", key_features(config_)}}, config.input),
      out_(scope / "out", query_features(config_), config.hidden, config.output) {}

Tensor CrossAttention::operator()(const Tensor& x, const Tensor& memory, const Context& context) const {
  const Tensor queries = q_(x, context);
  const auto project = [&] { return kv_(memory, context.in_stream(Stream::input)); };
  const Tensor keys_and_values = context.cache != nullptr ? context.cache->memory(site_, project) : project();
  return out_(attend(queries, keys_and_values, config_, local_heads(config_, context.tensor), site_, context),
              context);
}

}  // namespace braid
