#include "parallel/nn/layers/pointwise.h"

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/projection.h"
#include "support/error.h"

namespace braid {

using at::Tensor;

namespace {

// The output of `compute`, which selective recompute calls again instead of saving it.
Tensor recomputable(const Tensor& x, const TensorSource& compute, Backward backward, const Context& context) {
  return with_backward({x}, compute(), std::move(backward),
                       context.selective_recompute ? compute : TensorSource());
}

bool is_gelu(Activation activation) {
  return activation == Activation::gelu || activation == Activation::gelu_new;
}

// If `x` includes a `bias`, backward also accumulates that bias's gradient.
Tensor apply_gelu(Activation activation, const Tensor& x, ParameterRef bias, const Context& context) {
  const auto form = activation == Activation::gelu ? kernels::GeluForm::erf : kernels::GeluForm::tanh;
  const Tensor input = operand(x);
  const auto backward = [=](const Tensor& dy) {
    return std::vector{context.kernels->gelu_backward(dy, input, context.parameters->gradient(bias), form)};
  };
  return recomputable(x, [=] { return context.kernels->gelu(input, form); }, backward, context);
}

}  // namespace

Norm::Norm(const Scope& scope, int64_t features, NormOptions options)
    : options_(options),
      weight_(scope.parameter("weight", {features}, {.mean = static_cast<float>(1 - options.weight_offset)})),
      bias_(options.centered ? scope.parameter("bias", {features}, {}) : ParameterRef()) {}

Tensor Norm::operator()(const Tensor& x, const Context& context) const {
  if (CostTracer* trace = context.trace) {
    if (const int64_t features = context.parameters->shape(weight_)[0]; x.size(-1) != features) {
      throw bad_input("a norm of {} features was given {}", features, x.size(-1));
    }
    Operation operation{.inputs = {x},
                        .output = x.sizes().vec(),
                        .saves_inputs = true,
                        .weight = weight_,
                        .is_recomputable = context.selective_recompute};
    if (sums_over_ranks(context)) {
      operation.backward_collective = {
          CollectiveKind::all_reduce,
          2 * x.size(-1) * static_cast<int64_t>(c10::elementSize(kernels::wide_type(x)))};
    }
    return trace->record(operation);
  }
  const Tensor input = operand(x);
  return recomputable(
      x, [=, *this] { return normed(input, context); },
      [=, *this](const Tensor& dy) { return std::vector{backward(input, {dy, {}}, context)}; }, context);
}

NormedStream Norm::branch_from(const Tensor& x, const Context& context) const {
  if (context.trace != nullptr) {
    return {(*this)(x, context), x};
  }
  const Tensor input = operand(x);
  const TensorSource compute = [=, *this] { return normed(input, context); };
  const std::vector<Tensor> outputs = with_general_backward(
      {x}, {compute(), input},
      [=, *this](const std::vector<Tensor>& gradients) {
        return std::vector{backward(input, gradients, context)};
      },
      context.selective_recompute ? compute : TensorSource());
  return {outputs[0], outputs[1]};
}

NormedStream Norm::branch_from_sum(const Tensor& residual, const Tensor& x, const Dropout& dropout,
                                   const Context& context) const {
  if (context.trace != nullptr || x.dim() != 3) {
    return branch_from(dropout.add_to(residual, x, context), context);
  }
  const kernels::DropoutMask mask = dropout.mask_for(x.sizes().vec(), context);
  const kernels::NormedSum fused =
      context.kernels->add_and_norm(operand(x), mask, operand(residual), context.parameters->weight(weight_),
                                    context.parameters->weight(bias_), options_);
  const std::vector<Tensor> outputs = with_general_backward(
      {x, residual}, {fused.normed, fused.sum},
      [=, *this, sum = fused.sum](const std::vector<Tensor>& gradients) {
        const Tensor dsum = backward(sum, gradients, context);
        return std::vector{mask.rate > 0 ? context.kernels->dropout(dsum, mask, {}) : dsum, dsum};
      },
      context.selective_recompute ? [=, *this, sum = fused.sum] { return normed(sum, context); }
                                  : TensorSource());
  return {outputs[0], outputs[1]};
}

bool Norm::sums_over_ranks(const Context& context) const {
  return (context.divided_positions > 0 || (has_divided_rows_ && context.tensor.parts > 1)) &&
         (context.parameters->is_trained(weight_) || context.parameters->is_trained(bias_));
}

Tensor Norm::normed(const Tensor& x, const Context& context) const {
  return context.kernels->norm(x, context.parameters->weight(weight_), context.parameters->weight(bias_),
                               options_);
}

// From the gradients of the two parts of a `NormedStream`.
Tensor Norm::backward(const Tensor& x, const std::vector<Tensor>& gradients, const Context& context) const {
  const Tensor dy = operand(gradients[0]);
  Tensor dstream = operand(gradients[1]);
  if (!dy.defined()) {
    return dstream;
  }
  const Tensor weight = context.parameters->weight(weight_);
  const Tensor dweight = context.parameters->gradient(weight_);
  const Tensor dbias = context.parameters->gradient(bias_);
  if (!sums_over_ranks(context)) {
    return context.kernels->norm_backward(dy, x, weight, dweight, dbias, dstream, options_);
  }
  // Each tensor rank has seen only some positions, and their copies of the gradient must stay equal.
  const Tensor sums = dweight.new_zeros({2, dweight.numel()});
  Tensor dx =
      context.kernels->norm_backward(dy, x, weight, sums[0], bias_ ? sums[1] : Tensor(), dstream, options_);
  sum_over_tensor_group(sums, context).wait();
  dweight.add_(sums[0]);
  if (bias_) {
    dbias.add_(sums[1]);
  }
  return dx;
}

Tensor Dropout::operator()(const Tensor& x, const Context& context) const {
  return context.training && rate_ > 0 ? add_to({}, x, context) : x;
}

Tensor Dropout::add_to(const Tensor& residual, const Tensor& x, const Context& context) const {
  if (CostTracer* trace = context.trace) {
    if (rate_ > 0) {
      trace->use_once(site_);
    }
    if (rate_ < 0 || rate_ >= 1) {
      throw bad_input("{} has a rate of {}, which must be at least 0 and below 1", site_, rate_);
    }
    if (residual.defined() && residual.sizes() != x.sizes()) {
      throw bad_input("{} was given two shapes to add", site_);
    }
    if (residual.defined()) {
      trace->consume(residual);
    }
    return trace->record({.inputs = {x}, .output = x.sizes().vec()});
  }
  // An image, or any other sample that is not a sequence of rows, is masked as one long row.
  const Shape rows = x.dim() == 3 ? x.sizes().vec() : Shape{x.size(0), 1, x.numel() / x.size(0)};
  const kernels::DropoutMask mask = mask_for(rows, context);
  const bool has_residual = residual.defined();
  const Tensor y = context.kernels->dropout(operand(x).view(rows), mask,
                                            has_residual ? operand(residual).view(rows) : residual);
  return with_backward({x, residual}, y.view(x.sizes()), [=](const Tensor& dy) {
    return std::vector{
        mask.rate > 0 ? context.kernels->dropout(dy.view(rows), mask, {}).view(dy.sizes()) : dy,
        has_residual ? dy : Tensor()};
  });
}

kernels::DropoutMask Dropout::mask_for(const Shape& rows, const Context& context) const {
  kernels::DropoutMask mask = dropout_mask(rate_, site_, context);
  if (divided_) {
    const Range local = divided_->share(context.tensor);
    mask.first_column = rows[2] / local.size() * local.begin;
  } else if (context.divided_positions > 0) {
    mask.first_position = context.tensor.index * rows[1];
  }
  return mask;
}

Tensor activate(Activation activation, const Tensor& x, const Context& context) {
  if (CostTracer* trace = context.trace) {
    Shape shape = x.sizes().vec();
    if (is_gated(activation)) {
      shape.back() /= 2;
    }
    const bool is_relu = activation == Activation::relu;
    return trace->record({.inputs = {x},
                          .output = shape,
                          .saves_inputs = !is_relu,
                          .saves_output = is_relu,
                          .is_recomputable = context.selective_recompute && !is_relu});
  }
  if (activation == Activation::relu) {
    return x.relu();
  }
  if (is_gelu(activation)) {
    return apply_gelu(activation, x, {}, context);
  }
  const kernels::Kernels* kernels = context.kernels;
  const Tensor input = operand(x);
  const kernels::Gate gate = activation == Activation::geglu ? kernels::Gate::gelu : kernels::Gate::silu;
  const auto compute = [=] { return kernels->glu(input, gate); };
  const auto backward = [=](const Tensor& dy) { return std::vector{kernels->glu_backward(dy, input, gate)}; };
  return recomputable(x, compute, backward, context);
}

Tensor activate(Activation activation, const ColumnLinear& linear, const Tensor& x, const Context& context) {
  if (context.trace != nullptr || !is_gelu(activation)) {
    return activate(activation, linear(x, context), context);
  }
  const Projection projection{
      .weight = linear.weight(), .bias = linear.bias(), .split = ProjectionSplit::column, .sums_bias = false};
  return apply_gelu(activation, project(x, projection, context), linear.bias(), context);
}

Tensor add(const Tensor& a, const Tensor& b, const Context& context) {
  return context.trace != nullptr ? context.trace->record({.inputs = {a, b}, .output = a.sizes().vec()})
                                  : a.add(b);
}

Tensor scale(const Tensor& x, double factor, const Context& context) {
  return context.trace != nullptr ? context.trace->record({.inputs = {x}, .output = x.sizes().vec()})
                                  : x.mul(factor);
}

}  // namespace braid
