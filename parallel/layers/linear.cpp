#include "parallel/layers/linear.h"

#include <ATen/ops/empty.h>

#include "parallel/layers/kit.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

enum class Split { none, column, row };

Tensor rows_of(const Tensor& x) { return x.view({-1, x.size(-1)}); }

Tensor linear(const Tensor& x, ParameterRef weight, ParameterRef bias, Split split, const Context& context) {
  Shape shape = x.sizes().vec();
  shape.back() = context.parameters->shape(weight).front();
  if (Trace* trace = context.trace) {
    if (const int64_t inputs = context.parameters->shape(weight).back(); x.size(-1) != inputs) {
      throw bad_input("a linear layer of {} inputs was given {}", inputs, x.size(-1));
    }
    Operation operation{.inputs = {x}, .output = shape, .saves_inputs = true, .weight = weight, .bias = bias};
    operation.flops = 2.0 * static_cast<double>(x.numel() * shape.back());
    operation.scratch_bytes = context.kernels->linear_scratch_bytes(x, shape.back());
    if (split == Split::row) operation.forward_collective = {CollectiveKind::all_reduce, trace->bytes(shape)};
    if (split == Split::column) {
      operation.backward_collective = {CollectiveKind::all_reduce, trace->bytes(x.sizes().vec())};
    }
    return trace->note(operation);
  }

  const Tensor input = operand(x);
  const Tensor y = at::empty(shape, input.options());
  // The ranks' results are summed under a row split, so only one of them adds the bias.
  const bool adds_bias = split != Split::row || context.tensor.index == 0;
  context.kernels->matmul(rows_of(y), rows_of(input), context.parameters->weight(weight).t(),
                          {.bias = adds_bias ? context.parameters->weight(bias) : Tensor()});
  if (split == Split::row) sum_over_tensor_group(y, context).wait();

  return with_backward({x}, y, [=](const Tensor& dy) {
    const Kernels& kernels = *context.kernels;
    const Tensor dx = at::empty(input.sizes(), input.options());
    kernels.matmul(rows_of(dx), rows_of(dy), context.parameters->weight(weight), {});
    const Pending summed = split == Split::column ? sum_over_tensor_group(dx, context) : Pending();
    kernels.matmul(context.parameters->gradient(weight), rows_of(dy).t(), rows_of(input),
                   {.accumulate = true});
    if (bias) kernels.add_column_sums(context.parameters->gradient(bias), dy);
    summed.wait();
    return std::vector{dx};
  });
}

}  // namespace

Linear::Linear(const Scope& scope, int64_t inputs, int64_t outputs, LinearOptions options)
    : weight_(scope.parameter("weight", {outputs, inputs}, {.deviation = options.deviation})),
      bias_(options.bias ? scope.parameter("bias", {outputs}, {}) : ParameterRef()) {}

Tensor Linear::operator()(const Tensor& x, const Context& context) const {
  return linear(x, weight_, bias_, Split::none, context);
}

ColumnLinear::ColumnLinear(const Scope& scope, int64_t inputs, const std::vector<Output>& outputs,
                           LinearOptions options) {
  const auto declare = [&](const std::string& name, const Shape& rest, float deviation) {
    ParameterRef stacked{.count = static_cast<int>(outputs.size())};
    for (const auto& [output, features, gain] : outputs) {
      const ParameterRef part = (scope / output)
                                    .parameter(name, batched(features.size(), rest),
                                               {.deviation = gain * deviation}, features.split_along(0));
      if (!stacked) stacked.first = part.first;
    }
    return stacked;
  };
  weight_ = declare("weight", {inputs}, options.deviation);
  if (options.bias) bias_ = declare("bias", {}, 0);
}

Tensor ColumnLinear::operator()(const Tensor& x, const Context& context) const {
  return linear(x, weight_, bias_, Split::column, context);
}

RowLinear::RowLinear(const Scope& scope, const Features& inputs, int64_t outputs, LinearOptions options)
    : weight_(scope.parameter("weight", {outputs, inputs.size()}, {.deviation = options.deviation},
                              inputs.split_along(1))),
      bias_(options.bias ? scope.parameter("bias", {outputs}, {}) : ParameterRef()) {}

Tensor RowLinear::operator()(const Tensor& x, const Context& context) const {
  return linear(x, weight_, bias_, Split::row, context);
}

}  // namespace braid
