#include "parallel/layers/linear.h"

#include <ATen/ops/empty.h>

#include "parallel/layers/kit.h"
#include "parallel/layers/positions.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

enum class Split { none, column, row };

Tensor rows_of(const Tensor& x) { return x.view({-1, x.size(-1)}); }

// One use of a linear layer. Between the ranks of a tensor group, a row layer sums its output and a column
// layer its input's gradient. If they divide positions, each keeps only its part of those sums, and the other
// direction gathers instead.
struct Projection {
  ParameterRef weight;
  ParameterRef bias;
  Split split;
  Context context;

  bool takes_part() const { return context.divided_positions > 0 && split == Split::column; }
  bool gives_part() const { return context.divided_positions > 0 && split == Split::row; }

  Shape whole_shape(const Tensor& x, int64_t features) const {
    Shape shape = x.sizes().vec();
    if (takes_part()) shape[1] = context.divided_positions;
    shape.back() = features;
    return shape;
  }

  Arriving summed(const Tensor& partial) const {
    if (context.divided_positions > 0) return sum_positions(partial, context);
    return [partial, transfer = sum_over_tensor_group(partial, context)] {
      transfer.wait();
      return partial;
    };
  }

  Operation cost(const Tensor& x) const {
    const Trace& trace = *context.trace;
    const Shape weights = context.parameters->shape(weight);
    if (x.size(-1) != weights.back()) {
      throw bad_input("a linear layer of {} inputs was given {}", weights.back(), x.size(-1));
    }
    const Shape input = whole_shape(x, weights.back());
    const Shape output = whole_shape(x, weights.front());
    Operation operation{.inputs = {x},
                        .output = gives_part() ? part_of(output, context.tensor) : output,
                        .saves_inputs = true,
                        .weight = weight,
                        .bias = bias,
                        .flops = 2.0 * static_cast<double>(element_count(input) * weights.front()),
                        .scratch_bytes = context.kernels->linear_scratch_bytes(x, weights.front()),
                        .postponed_bytes = trace.bytes(input) + trace.bytes(output)};
    if (split == Split::none) return operation;
    const Shape& shared = split == Split::row ? output : input;
    auto& sum = split == Split::row ? operation.forward_collective : operation.backward_collective;
    sum = {CollectiveKind::all_reduce, trace.bytes(shared)};
    if (context.divided_positions == 0) return operation;
    const int64_t bytes = context.tensor.parts * trace.bytes(part_of(shared, context.tensor));
    sum = {CollectiveKind::reduce_scatter, bytes};
    operation.backward_gather = {CollectiveKind::all_gather, bytes};
    if (takes_part()) operation.forward_collective = operation.backward_gather;
    operation.unstreamed_bytes = (takes_part() ? 5 : 3) * bytes;
    return operation;
  }

  Tensor forward(const Tensor& x) const {
    const Tensor input = takes_part() ? gather_positions(operand(x), context)() : operand(x);
    const Tensor weights = context.parameters->weight(weight);
    const Tensor y = at::empty(whole_shape(x, weights.size(0)), input.options());
    // The ranks' results are summed under a row split, so only one of them adds the bias.
    const bool adds_bias = split != Split::row || context.tensor.index == 0;
    context.kernels->matmul(rows_of(y), rows_of(input), weights.t(),
                            {.bias = adds_bias ? context.parameters->weight(bias) : Tensor()});
    return split == Split::row ? summed(y)() : y;
  }

  // Each transfer that can goes on behind a product.
  Tensor backward(const Tensor& x, const Tensor& gradient) const {
    const Tensor dy = gives_part() ? gather_positions(gradient, context)() : gradient;
    const Arriving input = takes_part() ? gather_positions(x, context) : Arriving();
    Tensor dx = at::empty(whole_shape(x, x.size(-1)), x.options());
    context.kernels->matmul(rows_of(dx), rows_of(dy), context.parameters->weight(weight), {});
    const Arriving sum = split == Split::column ? summed(dx) : Arriving();
    const auto task = [*this, dy, whole = input ? input() : x] {
      context.kernels->matmul(context.parameters->gradient(weight), rows_of(dy).t(), rows_of(whole),
                              {.accumulate = true});
      if (bias) context.kernels->add_column_sums(context.parameters->gradient(bias), dy);
    };
    context.postponed != nullptr ? context.postponed->offer(task) : task();
    return sum ? sum() : dx;
  }
};

Tensor linear(const Tensor& x, const Projection& projection) {
  if (Trace* trace = projection.context.trace) return trace->note(projection.cost(x));
  return with_backward({x}, projection.forward(x), [projection, input = keep(x)](const Tensor& dy) {
    return std::vector{projection.backward(input(), dy)};
  });
}

}  // namespace

Linear::Linear(const Scope& scope, int64_t inputs, int64_t outputs, LinearOptions options)
    : weight_(scope.parameter("weight", {outputs, inputs}, {.deviation = options.deviation})),
      bias_(options.bias ? scope.parameter("bias", {outputs}, {}) : ParameterRef()) {}

Tensor Linear::operator()(const Tensor& x, const Context& context) const {
  return linear(x, {weight_, bias_, Split::none, context});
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
  return linear(x, {weight_, bias_, Split::column, context});
}

RowLinear::RowLinear(const Scope& scope, const Features& inputs, int64_t outputs, LinearOptions options)
    : weight_(scope.parameter("weight", {outputs, inputs.size()}, {.deviation = options.deviation},
                              inputs.split_along(1))),
      bias_(options.bias ? scope.parameter("bias", {outputs}, {}) : ParameterRef()) {}

Tensor RowLinear::operator()(const Tensor& x, const Context& context) const {
  return linear(x, {weight_, bias_, Split::row, context});
}

}  // namespace braid
