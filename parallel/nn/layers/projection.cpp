#include "parallel/nn/layers/projection.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/adapters.h"
#include "parallel/nn/layers/token_rows.h"
#include "parallel/nn/sequence_parallel.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

// The outputs that one product computes.
struct ProjectionPart {
  ParameterRef weight;
  ParameterRef bias;
  Range outputs;
};

bool is_in_one_bucket(ParameterRef stack, const Parameters& parameters) {
  for (int part = 1; part < stack.count; ++part) {
    if (parameters.bucket_of({stack.first + part}) != parameters.bucket_of(stack)) {
      return false;
    }
  }
  return true;
}

// There is one, unless some of the stacked weights or biases are frozen and others are not.
std::vector<ProjectionPart> parts_of(const Projection& projection, const Parameters& parameters) {
  const ParameterRef weights = projection.weight;
  const ParameterRef biases = projection.bias;
  if (is_in_one_bucket(weights, parameters) && is_in_one_bucket(biases, parameters)) {
    return {{.weight = weights, .bias = biases, .outputs = {0, parameters.shape(weights)[0]}}};
  }
  std::vector<ProjectionPart> parts;
  for (int part = 0; part < weights.count; ++part) {
    const ParameterRef weight{weights.first + part};
    const int64_t start = parts.empty() ? 0 : parts.back().outputs.end;
    parts.push_back({.weight = weight,
                     .bias = biases ? ParameterRef{biases.first + part} : ParameterRef(),
                     .outputs = {start, start + parameters.shape(weight)[0]}});
  }
  return parts;
}

struct RunningProjection : Projection {
  Context context;
  std::vector<ProjectionPart> parts = parts_of(*this, *context.parameters);
  LayerAdapters adapters{*this, context};
  TokenRows token_rows{weight, context};

  struct Result {
    Tensor y;
    Tensor hidden;  // The adapters', if there are any.
  };

  bool trains(ParameterRef ProjectionPart::* role) const {
    return std::ranges::any_of(
        parts, [&](const ProjectionPart& part) { return context.parameters->is_trained(part.*role); });
  }
  bool trains_weight() const { return trains(&ProjectionPart::weight); }
  bool trains_bias() const { return sums_bias && trains(&ProjectionPart::bias); }
  bool needs_input() const {
    return trains_weight() || adapters.needs_input(context) || token_rows.is_trained(context);
  }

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
        .saves_inputs = needs_input(),
        .has_gradient_in_output = gives_logits,
        .weight = weight,
        .bias = bias,
        .scratch_bytes = context.kernels->linear_scratch_bytes(x, row_stride(weights.front())),
        .is_linear = true,
        .deferred_bytes = (trains_weight() ? trace.bytes(input) : 0) +
                          (trains_weight() || trains_bias() ? trace.bytes(output) : 0)};
    for (const ProjectionPart& part : parts) {
      const double flops = 2.0 * static_cast<double>(element_count(input) * part.outputs.size());
      operation.flops += flops;
      (context.parameters->is_trained(part.weight) ? operation.weight_flops : operation.frozen_flops) +=
          flops;
    }
    if (adapters) {
      adapters.add_costs(operation, input, context);
    }
    if (token_rows) {
      token_rows.add_costs(operation, element_count(input) / input.back(), context);
    }
    if (split != ProjectionSplit::none) {
      add_collectives(operation, split == ProjectionSplit::row ? output : input);
    }
    return operation;
  }

  // `shared` is the shape that every tensor rank has in full.
  void add_collectives(Operation& operation, const Shape& shared) const {
    const CostTracer& trace = *context.trace;
    auto& sum = split == ProjectionSplit::row ? operation.forward_collective : operation.backward_collective;
    sum = {CollectiveKind::all_reduce, trace.bytes(shared)};
    if (context.divided_positions == 0) {
      return;
    }
    const int64_t bytes = context.tensor.parts * trace.bytes(part_of(shared, context.tensor));
    sum = {CollectiveKind::reduce_scatter, bytes};
    const Collective gather{CollectiveKind::all_gather, bytes};
    if (has_sharded_input()) {
      operation.forward_collective = gather;
    }
    if (has_sharded_output() || needs_input()) {
      operation.backward_gather = gather;
    }
    operation.collective_scratch_bytes = (has_sharded_input() ? 5 : 3) * bytes;
  }

  Result forward(const Tensor& x) const {
    const Tensor input = has_sharded_input() ? gather_positions(operand(x), context)() : operand(x);
    const int64_t outputs = parts.back().outputs.end;
    Tensor y = at::empty(full_shape(x, row_stride(outputs)), input.options());
    if (y.size(-1) > outputs) {
      y = y.narrow(-1, 0, outputs);
    }
    // The ranks' results are summed under a row split, so only one of them adds the bias.
    const bool adds_bias = split != ProjectionSplit::row || context.tensor.index == 0;
    for (const ProjectionPart& part : parts) {
      context.kernels->matmul(columns_of(y, part.outputs), rows_of(input),
                              context.parameters->weight(part.weight).t(),
                              {.bias = adds_bias ? context.parameters->weight(part.bias) : Tensor()});
    }
    if (token_rows) {
      token_rows.replace_logits(rows_of(y), rows_of(input), context.parameters->weight(bias), context);
    }
    const Tensor hidden = adapters ? adapters.forward(y, input, context) : Tensor();
    return {.y = split == ProjectionSplit::row ? sum_tensor_ranks(y, context)() : y, .hidden = hidden};
  }

  Tensor input_gradient(const Tensor& dy) const {
    Shape shape = dy.sizes().vec();
    shape.back() = context.parameters->shape(weight).back();
    Tensor dx = at::empty(shape, dy.options());
    for (const ProjectionPart& part : parts) {
      context.kernels->matmul(rows_of(dx), columns_of(dy, part.outputs),
                              context.parameters->weight(part.weight),
                              {.accumulate = &part != &parts.front()});
    }
    if (token_rows) {
      token_rows.correct_input_gradient(rows_of(dx), rows_of(dy), context);
    }
    return dx;
  }

  void add_weight_gradients(const Tensor& x, const Tensor& dy) const {
    for (const ProjectionPart& part : parts) {
      const Tensor own = columns_of(dy, part.outputs);
      if (context.parameters->is_trained(part.weight)) {
        add_weight_gradient(part.weight, own, rows_of(x), context);
      }
      if (sums_bias && context.parameters->is_trained(part.bias)) {
        context.kernels->add_column_sums(context.parameters->gradient(part.bias),
                                         parts.size() > 1 ? own.contiguous() : own);
      }
    }
  }

  // `x` is undefined unless it is needed. Where it can, each collective overlaps a matmul.
  Tensor backward(const Tensor& x, const Tensor& hidden, const Tensor& gradient) const {
    const Tensor dy = has_sharded_output() ? gather_positions(gradient, context)() : gradient;
    const PendingTensor input =
        has_sharded_input() && x.defined() ? gather_positions(x, context) : PendingTensor();
    Tensor dx = input_gradient(dy);
    const Tensor dhidden = adapters ? adapters.backward(dx, dy, context) : Tensor();
    const PendingTensor sum =
        split == ProjectionSplit::column ? sum_tensor_ranks(dx, context) : PendingTensor();
    const Tensor full = input ? input() : x;
    // Deferring these small products would hold `x` and `dy` for little gain.
    if (adapters) {
      adapters.add_weight_gradients(full, hidden, dhidden, dy, context);
    }
    if (token_rows.is_trained(context)) {
      token_rows.add_gradient(rows_of(full), rows_of(dy), context);
    }
    if (trains_weight() || trains_bias()) {
      const auto task = [*this, dy, kept = trains_weight() ? full : Tensor()] {
        add_weight_gradients(kept, dy);
      };
      if (context.deferred != nullptr) {
        context.deferred->run_or_defer(task);
      } else {
        task();
      }
    }
    return sum ? sum() : dx;
  }
};

}  // namespace

Tensor project(const Tensor& x, const Projection& projection, const Context& context) {
  const RunningProjection running{projection, context};
  if (CostTracer* trace = context.trace) {
    if (!projection.gives_logits) {
      trace->allow_adapters(projection.weight);
    }
    return trace->record(running.cost(x));
  }
  const TensorSource input = running.needs_input() ? save_for_backward(x) : [] { return Tensor(); };
  const RunningProjection::Result result = running.forward(x);
  const auto backward = [running, input, hidden = result.hidden](const std::vector<Tensor>& gradients) {
    const Tensor& dy = gradients.front();
    return std::vector{running.backward(input(), hidden, running.gives_logits ? dy : dy.contiguous())};
  };
  return with_general_backward({x}, {result.y}, backward).front();
}

void add_weight_gradient(ParameterRef weight, const Tensor& dy, const Tensor& x, const Context& context) {
  const auto [gradient, has_value] = context.parameters->gradient_to_write(weight);
  context.kernels->matmul(gradient, dy.t(), x, {.accumulate = has_value});
}

}  // namespace braid
