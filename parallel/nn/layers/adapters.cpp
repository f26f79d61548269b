#include "parallel/nn/layers/adapters.h"

#include <algorithm>

#include "parallel/nn/layer_support.h"

namespace braid {

using at::Tensor;

LayerAdapters::LayerAdapters(const Projection& projection, const Context& context)
    : split_(projection.split) {
  if (!context.uses_adapters) {
    return;
  }
  const std::vector<AdapterSpec>& all = context.parameters->spec().adapters;
  const ParameterRef stack = projection.weight;
  const auto end_of = [](const AdapterSpec& adapter) { return adapter.weight.first + adapter.weight.count; };
  for (auto adapter = std::ranges::upper_bound(all, stack.first, {}, end_of);
       adapter != all.end() && adapter->weight.first < stack.first + stack.count; ++adapter) {
    add(*adapter, stack, context);
  }
}

// Some of an adapter's weights may be in other layers, each of which then adds its term to A's gradient.
void LayerAdapters::add(const AdapterSpec& adapter, ParameterRef stack, const Context& context) {
  const Parameters& parameters = *context.parameters;
  const int64_t start = *this ? width() : 0;
  const Range hidden{start, start + parameters.shape(adapter.a)[0]};
  if (*this && !drops(context) &&
      parameters.bucket_of(factors_a_.back().weight) == parameters.bucket_of(adapter.a)) {
    ++factors_a_.back().weight.count;
    factors_a_.back().hidden.end = hidden.end;
  } else {
    factors_a_.push_back({.weight = adapter.a, .hidden = hidden, .adapter = &adapter});
  }
  const int begin = std::max(stack.first, adapter.weight.first);
  const int end = std::min(stack.first + stack.count, adapter.weight.first + adapter.weight.count);
  int64_t first_output = begin > stack.first ? parameters.shape({stack.first, begin - stack.first})[0] : 0;
  for (int adapted = begin; adapted < end; ++adapted) {
    const ParameterRef weight{adapter.b.first + adapted - adapter.weight.first};
    const Range outputs{first_output, first_output + parameters.shape(weight)[0]};
    factors_b_.push_back({.weight = weight, .hidden = hidden, .outputs = outputs});
    first_output = outputs.end;
  }
}

bool LayerAdapters::needs_input(const Context& context) const {
  return std::ranges::any_of(factors_a_,
                             [&](const FactorA& a) { return context.parameters->is_trained(a.weight); });
}

bool LayerAdapters::sums_hidden(const Context& context) const {
  if (split_ == ProjectionSplit::row) {
    return context.parameters->is_trained(factors_b_.front().weight);
  }
  return split_ == ProjectionSplit::column && needs_input(context);
}

void LayerAdapters::add_costs(Operation& operation, const Shape& input, const Context& context) const {
  const CostTracer& trace = *context.trace;
  const int64_t rows = element_count(input) / input.back();
  const auto add_product = [&](ParameterRef weight) {
    const Shape shape = context.parameters->shape(weight);
    const double flops = 2.0 * static_cast<double>(rows * element_count(shape));
    operation.flops += flops;
    operation.frozen_flops += context.parameters->is_trained(weight) ? 0 : flops;
    operation.streamed_bytes += trace.bytes({rows, shape[0] + shape[1]});
    ++operation.kernel_calls;
  };
  for (const FactorA& a : factors_a_) {
    add_product(a.weight);
    if (drops(context)) {
      operation.streamed_bytes += 2 * trace.bytes(input);
      ++operation.kernel_calls;
    }
  }
  for (const FactorB& b : factors_b_) {
    add_product(b.weight);
  }
  const int64_t hidden_bytes = trace.bytes({rows, width()});
  operation.saved_bytes += hidden_bytes;
  operation.scratch_bytes += hidden_bytes + (drops(context) ? 2 * trace.bytes(input) : 0);
  if (sums_hidden(context)) {
    operation.adapter_collective = {CollectiveKind::all_reduce, hidden_bytes};
  }
}

// `residual` may be undefined.
Tensor LayerAdapters::dropped(const Tensor& x, const Tensor& residual, const FactorA& factor,
                              const Context& context) const {
  if (!drops(context)) {
    return x;
  }
  kernels::DropoutMask mask = dropout_mask(first().dropout, factor.adapter->name + ".lora_dropout", context);
  if (const ParameterSpec& a = context.parameters->spec().parameters[factor.weight.first]; a.split) {
    mask.first_column = split(a.shape[1], context.tensor, a.split->granule).begin;
  }
  const Shape rows{x.size(0), -1, x.size(-1)};
  return context.kernels->dropout(x.view(rows), mask, residual.defined() ? residual.view(rows) : residual)
      .view(x.sizes());
}

Tensor LayerAdapters::forward(const Tensor& y, const Tensor& x, const Context& context) const {
  Tensor hidden = x.new_empty({rows_of(x).size(0), width()});
  for (const FactorA& a : factors_a_) {
    context.kernels->matmul(columns_of(hidden, a.hidden), rows_of(dropped(x, {}, a, context)),
                            context.parameters->weight(a.weight).t(), {});
  }
  hidden.mul_(first().scale);
  for (const FactorB& b : factors_b_) {
    context.kernels->matmul(columns_of(y, b.outputs), columns_of(hidden, b.hidden),
                            context.parameters->weight(b.weight).t(), {.accumulate = true});
  }
  return hidden;
}

Tensor LayerAdapters::backward(Tensor& dx, const Tensor& dy, const Context& context) const {
  Tensor dhidden = dy.new_empty({rows_of(dy).size(0), width()});
  Range written;
  for (const FactorB& b : factors_b_) {
    context.kernels->matmul(columns_of(dhidden, b.hidden), columns_of(dy, b.outputs),
                            context.parameters->weight(b.weight), {.accumulate = b.hidden == written});
    written = b.hidden;
  }
  dhidden.mul_(first().scale);
  for (const FactorA& a : factors_a_) {
    const Tensor term = drops(context) ? dx.new_empty(dx.sizes()) : dx;
    context.kernels->matmul(rows_of(term), columns_of(dhidden, a.hidden),
                            context.parameters->weight(a.weight), {.accumulate = !drops(context)});
    dx = dropped(term, dx, a, context);
  }
  return dhidden;
}

void LayerAdapters::add_weight_gradients(const Tensor& x, const Tensor& hidden, const Tensor& dhidden,
                                         const Tensor& dy, const Context& context) const {
  if (sums_hidden(context)) {
    sum_over_tensor_group(split_ == ProjectionSplit::row ? hidden : dhidden, context).wait();
  }
  for (const FactorA& a : factors_a_) {
    if (context.parameters->is_trained(a.weight)) {
      add_weight_gradient(a.weight, columns_of(dhidden, a.hidden), rows_of(dropped(x, {}, a, context)),
                          context);
    }
  }
  for (const FactorB& b : factors_b_) {
    if (context.parameters->is_trained(b.weight)) {
      add_weight_gradient(b.weight, columns_of(dy, b.outputs), columns_of(hidden, b.hidden), context);
    }
  }
}

}  // namespace braid
