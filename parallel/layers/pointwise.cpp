#include "parallel/layers/pointwise.h"

#include "parallel/autograd.h"
#include "parallel/trace.h"

namespace braid {

using at::Tensor;

Norm::Norm(const Scope& scope, int64_t features, NormOptions options)
    : options_(options),
      weight_(scope.parameter("weight", {features}, {.mean = 1})),
      bias_(options.centered ? scope.parameter("bias", {features}, {}) : ParameterRef()) {}

Tensor Norm::operator()(const Tensor& x, const Context& context) const {
  if (Trace* trace = context.trace) {
    return trace->note({.inputs = {x}, .output = x.sizes().vec(), .saves_inputs = true, .weight = weight_});
  }
  const Parameters* parameters = context.parameters;
  const Tensor input = untracked(x);
  const Tensor y =
      context.kernels->norm(input, parameters->weight(weight_), parameters->weight(bias_), options_);
  return with_backward({x}, y, [=, this](const Tensor& dy) {
    return std::vector{context.kernels->norm_backward(dy, input, parameters->weight(weight_),
                                                      parameters->gradient(weight_),
                                                      parameters->gradient(bias_), options_)};
  });
}

Tensor Dropout::operator()(const Tensor& x, const Context& context) const {
  return context.training && rate_ > 0 ? add_to({}, x, context) : x;
}

Tensor Dropout::add_to(const Tensor& residual, const Tensor& x, const Context& context) const {
  if (Trace* trace = context.trace) return trace->note({.inputs = {x}, .output = x.sizes().vec()});
  const DropoutMask mask = context.dropout(rate_, site_);
  const bool has_residual = residual.defined();
  const Tensor y =
      context.kernels->dropout(untracked(x), mask, has_residual ? untracked(residual) : residual);
  return with_backward({x, residual}, y, [=](const Tensor& dy) {
    return std::vector{mask.rate > 0 ? context.kernels->dropout(dy, mask, {}) : dy,
                       has_residual ? dy : Tensor()};
  });
}

Tensor gelu(const Tensor& x, const Context& context) {
  if (Trace* trace = context.trace) {
    return trace->note({.inputs = {x}, .output = x.sizes().vec(), .saves_inputs = true});
  }
  const Tensor input = untracked(x);
  return with_backward({x}, context.kernels->gelu(input), [=](const Tensor& dy) {
    return std::vector{context.kernels->gelu_backward(dy, input)};
  });
}

Tensor swiglu(const Tensor& x, const Context& context) {
  if (Trace* trace = context.trace) {
    Shape shape = x.sizes().vec();
    shape.back() /= 2;
    return trace->note({.inputs = {x}, .output = shape, .saves_inputs = true});
  }
  const Tensor input = untracked(x);
  return with_backward({x}, context.kernels->swiglu(input), [=](const Tensor& dy) {
    return std::vector{context.kernels->swiglu_backward(dy, input)};
  });
}

}  // namespace braid
