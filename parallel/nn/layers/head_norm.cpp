#include "parallel/nn/layers/head_norm.h"

#include "parallel/nn/layer_support.h"
#include "support/error.h"

namespace braid {

using at::Tensor;

HeadNorm::HeadNorm(const Scope& scope, int64_t heads, int64_t kv_heads, int64_t head_size,
                   NormOptions options)
    : heads_(heads), kv_heads_(kv_heads), head_size_(head_size), options_(options) {
  if (options.centered) {
    throw bad_input(
        "{} asks for a centered norm of its heads, but only RMSNorm is supported; set centered to false",
        scope.name());
  }
  const Initializer initializer{.mean = static_cast<float>(1 - options.weight_offset)};
  query_weight_ = (scope / "q_norm").parameter("weight", {head_size}, initializer);
  key_weight_ = (scope / "k_norm").parameter("weight", {head_size}, initializer);
}

Tensor HeadNorm::operator()(const Tensor& qkv, const Context& context) const {
  if (context.trace != nullptr) {
    return record(qkv, context);
  }
  const Tensor input = operand(qkv);
  return with_backward({qkv}, context.kernels->norm_heads(input, kernel_options(context)),
                       [=, *this](const Tensor& dy) { return std::vector{backward(dy, input, context)}; });
}

bool HeadNorm::is_trained(const Context& context) const {
  return context.parameters->is_trained(query_weight_) || context.parameters->is_trained(key_weight_);
}

Tensor HeadNorm::record(const Tensor& qkv, const Context& context) const {
  Operation operation{.inputs = {qkv},
                      .output = qkv.sizes().vec(),
                      .saves_inputs = true,
                      .weight = query_weight_,
                      .bias = key_weight_};
  if (is_trained(context)) {
    const auto wide = static_cast<int64_t>(c10::elementSize(kernels::wide_type(qkv)));
    operation.backward_collective = {CollectiveKind::all_reduce, 2 * head_size_ * wide};
  }
  return context.trace->record(operation);
}

Tensor HeadNorm::backward(const Tensor& dy, const Tensor& qkv, const Context& context) const {
  const Tensor sums = qkv.new_zeros({2, head_size_}, kernels::wide_type(qkv));
  Tensor dx = context.kernels->norm_heads_backward(dy, qkv, sums, kernel_options(context));
  if (!is_trained(context)) {
    return dx;
  }
  // Each tensor rank has seen only some heads, and their copies of the gradient must stay equal.
  sum_over_tensor_group(sums, context).wait();
  context.parameters->gradient(query_weight_).add_(sums[0]);
  context.parameters->gradient(key_weight_).add_(sums[1]);
  return dx;
}

kernels::HeadNormOptions HeadNorm::kernel_options(const Context& context) const {
  const int64_t kv_heads = split(kv_heads_, context.tensor).size();
  return {.heads = kv_heads * (heads_ / kv_heads_),
          .kv_heads = kv_heads,
          .query_weight = context.parameters->weight(query_weight_),
          .key_weight = context.parameters->weight(key_weight_),
          .norm = options_};
}

}  // namespace braid
