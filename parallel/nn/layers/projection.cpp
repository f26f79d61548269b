#include "parallel/nn/layers/projection.h"

#include <ATen/ops/empty.h>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/sequence_parallel.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

Tensor rows_of(const Tensor& x) { return x.view({-1, x.size(-1)}); }

struct RunningProjection : Projection {
  Context context;

  bool has_sharded_input() const { return context.divided_positions > 0 && split == ProjectionSplit::column; }
  bool has_sharded_output() const { return context.divided_positions > 0 && split == ProjectionSplit::row; }

  int64_t row_stride(int64_t outputs) const {
    return gives_logits ? context.kernels->logits_stride(outputs) : outputs;
  }

  Shape full_shape(const Tensor& x, int64_t features) const {
    Shape shape = x.sizes().vec();
    if (has_sharded_input()) {
      shape[1] = context.divided_positions;
    }
    shape.back() = features;
    return shape;
  }

  PendingTensor summed(const Tensor& partial) const {
    if (context.divided_positions > 0) {
      return reduce_scatter_positions(partial, context);
    }
    return [partial, transfer = sum_over_tensor_group(partial, context)] {
      transfer.wait();
      return partial;
    };
  }

  Operation cost(const Tensor& x) const {
    const CostTracer& trace = *context.trace;
    const Shape weights = context.parameters->shape(weight);
    if (x.size(-1) != weights.back()) {
      throw bad_input("a linear layer of {} inputs was given {}", weights.back(), x.size(-1));
    }
    const Shape input = full_shape(x, weights.back());
    const Shape output = full_shape(x, weights.front());
    Operation operation{
        .inputs = {x},
        .output = has_sharded_output() ? part_of(output, context.tensor) : output,
        .saves_inputs = true,
        .has_gradient_in_output = gives_logits,
        .weight = weight,
        .bias = bias,
        .flops = 2.0 * static_cast<double>(element_count(input) * weights.front()),
        .scratch_bytes = context.kernels->linear_scratch_bytes(x, row_stride(weights.front())),
        .deferred_bytes = trace.bytes(input) + trace.bytes(output)};
    if (split == ProjectionSplit::none) {
      return operation;
    }
    const Shape& shared = split == ProjectionSplit::row ? output : input;
    auto& sum = split == ProjectionSplit::row ? operation.forward_collective : operation.backward_collective;
    sum = {CollectiveKind::all_reduce, trace.bytes(shared)};
    if (context.divided_positions == 0) {
      return operation;
    }
    const int64_t bytes = context.tensor.parts * trace.bytes(part_of(shared, context.tensor));
    sum = {CollectiveKind::reduce_scatter, bytes};
    operation.backward_gather = {CollectiveKind::all_gather, bytes};
    if (has_sharded_input()) {
      operation.forward_collective = operation.backward_gather;
    }
    operation.collective_scratch_bytes = (has_sharded_input() ? 5 : 3) * bytes;
    return operation;
  }

  Tensor forward(const Tensor& x) const {
    const Tensor input = has_sharded_input() ? gather_positions(operand(x), context)() : operand(x);
    const Tensor weights = context.parameters->weight(weight);
    Tensor y = at::empty(full_shape(x, row_stride(weights.size(0))), input.options());
    if (y.size(-1) > weights.size(0)) {
      y = y.narrow(-1, 0, weights.size(0));
    }
    // The ranks' results are summed under a row split, so only one of them adds the bias.
    const bool adds_bias = split != ProjectionSplit::row || context.tensor.index == 0;
    context.kernels->matmul(rows_of(y), rows_of(input), weights.t(),
                            {.bias = adds_bias ? context.parameters->weight(bias) : Tensor()});
    return split == ProjectionSplit::row ? summed(y)() : y;
  }

  // Where it can, each collective overlaps a matmul.
  Tensor backward(const Tensor& x, const Tensor& gradient) const {
    const Tensor dy = has_sharded_output() ? gather_positions(gradient, context)() : gradient;
    const PendingTensor input = has_sharded_input() ? gather_positions(x, context) : PendingTensor();
    Tensor dx = at::empty(full_shape(x, x.size(-1)), x.options());
    context.kernels->matmul(rows_of(dx), rows_of(dy), context.parameters->weight(weight), {});
    const PendingTensor sum = split == ProjectionSplit::column ? summed(dx) : PendingTensor();
    const auto task = [*this, dy, full = input ? input() : x] {
      const auto [dweight, has_value] = context.parameters->gradient_to_write(weight);
      context.kernels->matmul(dweight, rows_of(dy).t(), rows_of(full), {.accumulate = has_value});
      if (bias && sums_bias) {
        context.kernels->add_column_sums(context.parameters->gradient(bias), rows_of(dy));
      }
    };
    if (context.deferred != nullptr) {
      context.deferred->run_or_defer(task);
    } else {
      task();
    }
    return sum ? sum() : dx;
  }
};

}  // namespace

Tensor project(const Tensor& x, const Projection& projection, const Context& context) {
  const RunningProjection running{projection, context};
  if (CostTracer* trace = context.trace) {
    return trace->record(running.cost(x));
  }
  const auto backward = [running, input = save_for_backward(x)](const std::vector<Tensor>& gradients) {
    const Tensor& dy = gradients.front();
    return std::vector{running.backward(input(), running.gives_logits ? dy : dy.contiguous())};
  };
  return with_general_backward({x}, {running.forward(x)}, backward).front();
}

}  // namespace braid
