#include "kernels/heads.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <limits>

namespace braid::kernels {
namespace {

using at::Tensor;

Tensor positions(const Tensor& beside, int64_t count) {
  return at::arange(count, beside.options().dtype(at::kLong));
}

// Each key's position, less each query's.
Tensor distances(const Tensor& beside, int64_t length) {
  const Tensor all = positions(beside, length);
  return all.sub(all.unsqueeze(1));
}

// For each query and key of a sequence, row by row, its column of the bias.
Tensor bias_columns(const Tensor& beside, int64_t length) {
  return distances(beside, length).add_(length - 1).flatten();
}

}  // namespace

Tensor split_heads(const Tensor& x, int64_t head_size) {
  return x.unflatten(2, {-1, head_size}).transpose(1, 2);
}

Tensor join_heads(const Tensor& x) { return x.transpose(1, 2).flatten(2); }

std::vector<Tensor> attention_parts(const Tensor& qkv, const AttentionOptions& options) {
  const Tensor heads = split_heads(qkv, options.head_size);
  if (!options.memory.defined()) {
    return heads.split_with_sizes({options.heads, options.kv_heads, options.kv_heads}, 1);
  }
  const std::vector<Tensor> halves = split_heads(options.memory, options.head_size).chunk(2, 1);
  return {heads, halves[0], halves[1]};
}

AttentionGradients join_gradients(const std::vector<Tensor>& parts, const AttentionOptions& options) {
  const Tensor q = join_heads(parts[0]);
  const Tensor k = join_heads(parts[1]);
  const Tensor v = join_heads(parts[2]);
  if (options.memory.defined()) {
    return {q.contiguous(), at::cat({k, v}, 2)};
  }
  return {at::cat({q, k, v}, 2)};
}

bool has_window(const Tensor& qkv, const AttentionOptions& options) {
  return options.window > 0 && options.window < options.queries(qkv);
}

bool has_offsets(const Tensor& qkv, const AttentionOptions& options) {
  return has_window(qkv, options) || options.key_counts.defined() || options.bias.defined();
}

Tensor score_offsets(const Tensor& qkv, const AttentionOptions& options, at::ScalarType type) {
  constexpr double hidden = -std::numeric_limits<double>::infinity();
  const int64_t keys = options.keys(qkv);
  Tensor offsets =
      options.bias.defined()
          ? options.bias.index_select(1, bias_columns(qkv, keys)).view({1, -1, keys, keys}).to(type)
          : at::zeros({1, 1, 1, keys}, qkv.options().dtype(type));
  if (options.causal) {
    offsets = offsets.masked_fill(distances(qkv, keys).gt(0), hidden);
  }
  if (has_window(qkv, options)) {
    offsets = offsets.masked_fill(distances(qkv, keys).le(-options.window), hidden);
  }
  if (!options.key_counts.defined()) {
    return offsets;
  }
  return offsets.masked_fill(positions(qkv, keys).ge(options.key_counts.view({-1, 1, 1, 1})), hidden);
}

Tensor score_bias_gradient(const Tensor& dscores, const AttentionOptions& options) {
  const Tensor summed = dscores.sum(0, /*keepdim=*/false, options.bias.scalar_type());
  return options.bias.new_zeros(options.bias.sizes())
      .index_add_(1, bias_columns(dscores, dscores.size(-1)), summed.flatten(1));
}

}  // namespace braid::kernels
