#include "parallel/layers/image.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>

#include <cmath>

#include "parallel/layers/kit.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

Tensor wide(const Tensor& x) { return x.to(wide_type(x)); }

// Most CPUs convolve narrow types many times slower than they widen them.
Tensor for_convolving(const Tensor& x) { return x.is_cpu() ? wide(x) : x; }

Tensor joined(const std::vector<Tensor>& groups) { return groups.size() == 1 ? groups[0] : at::cat(groups); }

void require_images(const Tensor& x, int64_t channels) {
  if (x.dim() != 4 || x.size(1) != channels) {
    throw bad_input("a layer needs [samples, {}, height, width]", channels);
  }
}

std::optional<TensorSplit> split_of(Channels channels, int axis) {
  return channels.is_divided ? std::optional(channels.features().split_along(axis)) : std::nullopt;
}

}  // namespace

Convolution::Convolution(const Scope& scope, Channels inputs, Channels outputs, int64_t size, int64_t stride)
    : inputs_(inputs),
      outputs_(outputs),
      size_(size),
      stride_(stride),
      weight_(scope.parameter("weight", {outputs.count, inputs.count, size, size},
                              {.deviation = std::sqrt(2 / static_cast<float>(outputs.count * size * size))},
                              inputs.is_divided ? split_of(inputs, 1) : split_of(outputs, 0))) {}

Tensor Convolution::operator()(const Tensor& x, const Context& context) const {
  const Shape filters = context.parameters->shape(weight_);
  require_images(x, filters[1]);
  const auto side = [&](int axis) { return (x.size(axis) + size_ / 2 * 2 - size_) / stride_ + 1; };
  const Shape made{x.size(0), filters[0], side(2), side(3)};
  const bool sums_output = inputs_.is_divided && context.tensor.parts > 1;
  const bool keeps_share = sums_output && outputs_.is_divided;
  const bool sums_gradient = !inputs_.is_divided && outputs_.is_divided;
  const Range kept = keeps_share ? outputs_.features().share(context.tensor) : Range{0, made[1]};
  if (Trace* trace = context.trace) {
    // The libraries copy the operands into layouts of their own, or unfold the input.
    const int64_t copies = 2 * (x.numel() + element_count(made) + element_count(filters));
    const int64_t unfolded =
        x.scalar_type() == at::kDouble ? element_count(made) / made[1] * filters[1] * size_ * size_ : 0;
    Operation operation{
        .inputs = {x},
        .output = {made[0], kept.size(), made[2], made[3]},
        .saves_inputs = true,
        .weight = weight_,
        .flops =
            2 * static_cast<double>(element_count(made)) * static_cast<double>(filters[1] * size_ * size_),
        .scratch_bytes = (copies + unfolded) * static_cast<int64_t>(c10::elementSize(wide_type(x)))};
    if (sums_output) operation.forward_collective = {CollectiveKind::all_reduce, trace->bytes(made)};
    if (keeps_share) operation.backward_collective = operation.forward_collective;
    if (sums_gradient) {
      operation.backward_collective = {CollectiveKind::all_reduce, trace->bytes(x.sizes().vec())};
    }
    return trace->note(operation);
  }

  const Tensor input = operand(x);
  const Shape stride{stride_, stride_};
  const Shape padding{size_ / 2, size_ / 2};
  const Tensor y = at::convolution(for_convolving(input), for_convolving(context.parameters->weight(weight_)),
                                   {}, stride, padding, {1, 1}, false, {0, 0}, 1)
                       .to(x.scalar_type())
                       .contiguous();
  if (sums_output) sum_over_tensor_group(y, context).wait();

  const bool needs_dx = x.requires_grad() || sums_gradient;
  return with_backward(
      {x}, keeps_share ? y.slice(1, kept.begin, kept.end).clone(at::MemoryFormat::Contiguous) : y,
      [=, *this](Tensor dy) {
        if (keeps_share) {
          const Tensor whole = dy.new_zeros(made);
          whole.slice(1, kept.begin, kept.end).copy_(dy);
          sum_over_tensor_group(whole, context).wait();
          dy = whole;
        }
        auto [dx, dweight, dbias] = at::convolution_backward(
            for_convolving(dy), for_convolving(input), for_convolving(context.parameters->weight(weight_)),
            {}, stride, padding, {1, 1}, false, {0, 0}, 1, {needs_dx, true, false});
        if (needs_dx) dx = dx.to(input.scalar_type()).contiguous();
        const Pending summed = sums_gradient ? sum_over_tensor_group(dx, context) : Pending();
        context.parameters->gradient(weight_).add_(dweight);
        summed.wait();
        return std::vector{needs_dx ? dx : Tensor()};
      });
}

BatchNorm::BatchNorm(const Scope& scope, Channels channels, double epsilon)
    : epsilon_(epsilon),
      weight_(scope.parameter("weight", {channels.count}, {.mean = 1}, split_of(channels, 0))),
      bias_(scope.parameter("bias", {channels.count}, {}, split_of(channels, 0))),
      mean_(scope.statistic("running_mean", {channels.count}, 0, split_of(channels, 0))),
      variance_(scope.statistic("running_var", {channels.count}, 1, split_of(channels, 0))) {}

Tensor BatchNorm::operator()(const Tensor& x, const Context& context) const {
  if (Trace* trace = context.trace) {
    const ModelSpec& spec = context.parameters->spec();
    require_images(x, context.parameters->shape(weight_)[0]);
    trace->use_once(spec.parameters[mean_.first].name);
    const int64_t statistics = 2 * x.size(1) * ceil_div(x.size(0), spec.sample_group);
    return trace->note({.inputs = {x},
                        .output = x.sizes().vec(),
                        .saves_inputs = true,
                        .weight = weight_,
                        .saved_bytes = statistics * element_bytes(master_of(spec.precision)),
                        .scratch_bytes = trace->bytes(x.sizes().vec())});
  }
  const Parameters* parameters = context.parameters;
  const auto value = [=](ParameterRef parameter) { return wide(parameters->weight(parameter)); };
  if (!context.training) {
    return std::get<0>(at::native_batch_norm(x, value(weight_), value(bias_), value(mean_), value(variance_),
                                             false, 0, epsilon_));
  }

  const int64_t group = parameters->spec().sample_group;
  const std::vector<Tensor> inputs = operand(x).split(group);
  std::vector<Tensor> outputs(inputs.size());
  std::vector<Tensor> means(inputs.size());
  std::vector<Tensor> inverse_deviations(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    std::tie(outputs[i], means[i], inverse_deviations[i]) =
        at::native_batch_norm(inputs[i], value(weight_), value(bias_), {}, {}, true, 0, epsilon_);
  }
  // The statistics are added in backward, which runs once however often forward does.
  return with_backward({x}, joined(outputs), [=, *this](const Tensor& dy) {
    std::vector<Tensor> gradients = dy.split(group);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto [dx, dweight, dbias] =
          at::native_batch_norm_backward(gradients[i], inputs[i], value(weight_), {}, {}, means[i],
                                         inverse_deviations[i], true, epsilon_, {true, true, true});
      gradients[i] = dx;
      parameters->gradient(weight_).add_(dweight);
      parameters->gradient(bias_).add_(dbias);
      parameters->gradient(mean_).add_(means[i]);
      const auto count = static_cast<double>(dx.size(0) * dx.size(2) * dx.size(3));
      parameters->gradient(variance_).add_(inverse_deviations[i].pow(-2).sub_(epsilon_).clamp_min_(0),
                                           count / std::max(1.0, count - 1));
    }
    return std::vector{joined(gradients)};
  });
}

Tensor max_pool(const Tensor& x, const Context& context) {
  if (context.trace == nullptr) return at::max_pool2d(x, {3, 3}, {2, 2}, {1, 1});
  const Shape shape{x.size(0), x.size(1), ceil_div(x.size(2), 2), ceil_div(x.size(3), 2)};
  return context.trace->note({.inputs = {x},
                              .output = shape,
                              .saves_inputs = true,
                              .saved_bytes = element_count(shape) * static_cast<int64_t>(sizeof(int64_t))});
}

Tensor mean_pool(const Tensor& x, const Context& context) {
  if (context.trace == nullptr) return x.mean({2, 3});
  return context.trace->note({.inputs = {x}, .output = {x.size(0), x.size(1)}});
}

}  // namespace braid
