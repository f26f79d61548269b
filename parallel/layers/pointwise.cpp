#include "parallel/layers/pointwise.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "parallel/layers/kit.h"
#include "support/error.h"

namespace braid {

using at::Tensor;

namespace {

// The output of `make`, which selective recompute calls again instead of keeping that.
Tensor cheaply_made(const Tensor& x, const Kept& make, Backward backward, const Context& context) {
  return with_backward({x}, make(), std::move(backward), context.selective_recompute ? make : Kept());
}

}  // namespace

Norm::Norm(const Scope& scope, int64_t features, NormOptions options)
    : options_(options),
      weight_(scope.parameter("weight", {features}, {.mean = 1})),
      bias_(options.centered ? scope.parameter("bias", {features}, {}) : ParameterRef()) {}

Tensor Norm::operator()(const Tensor& x, const Context& context) const {
  if (Trace* trace = context.trace) {
    if (const int64_t features = context.parameters->shape(weight_)[0]; x.size(-1) != features) {
      throw bad_input("a norm of {} features was given {}", features, x.size(-1));
    }
    Operation operation{.inputs = {x},
                        .output = x.sizes().vec(),
                        .saves_inputs = true,
                        .weight = weight_,
                        .can_be_remade = context.selective_recompute};
    if (context.divided_positions > 0) {
      operation.backward_collective = {CollectiveKind::all_reduce,
                                       2 * x.size(-1) * static_cast<int64_t>(c10::elementSize(wide_type(x)))};
    }
    return trace->note(operation);
  }
  const Parameters* parameters = context.parameters;
  const Kernels* kernels = context.kernels;
  const Tensor input = operand(x);
  const auto make = [=, *this] {
    return kernels->norm(input, parameters->weight(weight_), parameters->weight(bias_), options_);
  };
  const auto backward = [=, *this](const Tensor& dy) {
    const Tensor weight = parameters->weight(weight_);
    const Tensor dweight = parameters->gradient(weight_);
    const Tensor dbias = parameters->gradient(bias_);
    if (context.divided_positions == 0) {
      return std::vector{kernels->norm_backward(dy, input, weight, dweight, dbias, options_)};
    }
    // Each tensor rank has seen only some positions, and their copies of the gradient must stay alike.
    const Tensor sums = dweight.new_zeros({2, dweight.numel()});
    const Tensor dx =
        kernels->norm_backward(dy, input, weight, sums[0], bias_ ? sums[1] : Tensor(), options_);
    sum_over_tensor_group(sums, context).wait();
    dweight.add_(sums[0]);
    if (bias_) dbias.add_(sums[1]);
    return std::vector{dx};
  };
  return cheaply_made(x, make, backward, context);
}

Tensor Dropout::operator()(const Tensor& x, const Context& context) const {
  return context.training && rate_ > 0 ? add_to({}, x, context) : x;
}

Tensor Dropout::add_to(const Tensor& residual, const Tensor& x, const Context& context) const {
  if (Trace* trace = context.trace) {
    if (rate_ > 0) trace->use_once(site_);
    if (rate_ < 0 || rate_ >= 1) {
      throw bad_input("{} has a rate of {}, which must be at least 0 and below 1", site_, rate_);
    }
    if (residual.defined() && residual.sizes() != x.sizes()) {
      throw bad_input("{} was given two shapes to add", site_);
    }
    if (residual.defined()) trace->check_type(residual);
    return trace->note({.inputs = {x}, .output = x.sizes().vec()});
  }
  // An image, or any other sample that is not a sequence of rows, is masked as one long row.
  const Shape rows = x.dim() == 3 ? x.sizes().vec() : Shape{x.size(0), 1, x.numel() / x.size(0)};
  DropoutMask mask = dropout_mask(rate_, site_, context);
  if (divided_) {
    const Range mine = divided_->share(context.tensor);
    mask.first_column = rows[2] / mine.size() * mine.begin;
  } else if (context.divided_positions > 0) {
    mask.first_position = context.tensor.index * rows[1];
  }
  const bool has_residual = residual.defined();
  const Tensor y = context.kernels->dropout(operand(x).view(rows), mask,
                                            has_residual ? operand(residual).view(rows) : residual);
  return with_backward({x, residual}, y.view(x.sizes()), [=](const Tensor& dy) {
    return std::vector{
        mask.rate > 0 ? context.kernels->dropout(dy.view(rows), mask, {}).view(dy.sizes()) : dy,
        has_residual ? dy : Tensor()};
  });
}

Tensor activate(Activation activation, const Tensor& x, const Context& context) {
  if (Trace* trace = context.trace) {
    Shape shape = x.sizes().vec();
    if (is_gated(activation)) shape.back() /= 2;
    const bool is_relu = activation == Activation::relu;
    return trace->note(
        {.inputs = {x},
         .output = shape,
         .saves_inputs = !is_relu,
         .saves_output = is_relu,
         .saved_bytes = activation == Activation::geglu ? trace->bytes(shape) : 0,
         .scratch_bytes = activation == Activation::geglu ? 3 * trace->bytes(shape) : 0,
         .can_be_remade = context.selective_recompute && !is_relu && activation != Activation::geglu});
  }
  if (activation == Activation::relu) return x.relu();
  if (activation == Activation::geglu) {
    const std::vector<Tensor> halves = x.chunk(2, -1);
    return at::gelu(halves[0], "tanh").mul(halves[1]);
  }
  const Kernels* kernels = context.kernels;
  const Tensor input = operand(x);
  const auto make = [=] {
    if (activation == Activation::gelu) return at::gelu(input);
    return activation == Activation::gelu_new ? kernels->gelu(input) : kernels->swiglu(input);
  };
  const auto backward = [=](const Tensor& dy) {
    if (activation == Activation::gelu) return std::vector{at::gelu_backward(dy, input)};
    return std::vector{activation == Activation::gelu_new ? kernels->gelu_backward(dy, input)
                                                          : kernels->swiglu_backward(dy, input)};
  };
  return cheaply_made(x, make, backward, context);
}

Tensor add(const Tensor& a, const Tensor& b, const Context& context) {
  return context.trace != nullptr ? context.trace->note({.inputs = {a, b}, .output = a.sizes().vec()})
                                  : a.add(b);
}

Tensor scale(const Tensor& x, double factor, const Context& context) {
  return context.trace != nullptr ? context.trace->note({.inputs = {x}, .output = x.sizes().vec()})
                                  : x.mul(factor);
}

}  // namespace braid
