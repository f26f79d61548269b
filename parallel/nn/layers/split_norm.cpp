#include "parallel/nn/layers/split_norm.h"

#include "parallel/nn/layer_support.h"

namespace braid {

using at::Tensor;

Tensor SplitNorm::operator()(const Tensor& x, const Context& context) const {
  if (context.tensor.parts == 1) {
    return Norm(weight_, bias_, options_, /*has_divided_rows=*/false)(x, context);
  }
  if (context.trace != nullptr) {
    return record(x, context);
  }
  const Tensor input = operand(x);
  const Tensor mean = options_.centered ? row_means(input, context) : Tensor();
  const auto centered = [=] { return mean.defined() ? input.sub(mean) : kernels::wide(input); };
  const Tensor deviations = centered();
  const Tensor inverse = row_means(deviations.square(), context).add_(options_.epsilon).rsqrt_();
  const Tensor y = deviations.mul(inverse).mul_(gain(context));
  if (bias_) {
    y.add_(context.parameters->weight(bias_));
  }
  return with_backward({x}, y.to(x.scalar_type()), [=, *this](const Tensor& dy) {
    const Tensor dx = backward(kernels::wide(dy), centered().mul(inverse), context).mul_(inverse);
    return std::vector{dx.to(dy.scalar_type())};
  });
}

Tensor SplitNorm::record(const Tensor& x, const Context& context) const {
  const auto wide = static_cast<int64_t>(c10::elementSize(kernels::wide_type(x)));
  const Collective sum{CollectiveKind::all_reduce, x.numel() / x.size(-1) * wide};
  const int sums = options_.centered ? 2 : 1;
  for (int count = 0; count < sums; ++count) {
    context.trace->record_collectives(sum, sum);
  }
  return context.trace->record({.inputs = {x},
                                .output = x.sizes().vec(),
                                .saves_inputs = true,
                                .weight = weight_,
                                .bias = bias_,
                                .saved_bytes = sums * sum.bytes,
                                .scratch_bytes = 4 * x.numel() * wide,
                                .kernel_calls = 6});
}

Tensor SplitNorm::gain(const Context& context) const {
  return kernels::wide(context.parameters->weight(weight_)).add(options_.weight_offset);
}

// Over the features of all ranks, in the wide type.
Tensor SplitNorm::row_means(const Tensor& x, const Context& context) const {
  Tensor sums = x.sum(-1, /*keepdim=*/true, kernels::wide_type(x));
  sum_over_tensor_group(sums, context).wait();
  return sums.div_(context.parameters->spec().parameters[weight_.first].shape[0]);
}

// `unit` is the normalised input. The result has yet to be divided by each row's deviation.
Tensor SplitNorm::backward(const Tensor& dy, const Tensor& unit, const Context& context) const {
  const auto add_sums = [&](ParameterRef parameter, const Tensor& terms) {
    if (context.parameters->is_trained(parameter)) {
      context.parameters->gradient(parameter).add_(terms.view({-1, terms.size(-1)}).sum(0));
    }
  };
  add_sums(weight_, dy.mul(unit));
  add_sums(bias_, dy);
  const Tensor dunit = dy.mul(gain(context));
  const Tensor dx = dunit.sub(unit.mul(row_means(dunit.mul(unit), context)));
  return options_.centered ? dx.sub_(row_means(dunit, context)) : dx;
}

}  // namespace braid
