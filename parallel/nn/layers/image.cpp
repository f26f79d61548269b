#include "parallel/nn/layers/image.h"

#include <ATen/ops/full.h>
#include <ATen/ops/native_batch_norm.h>

#include <cmath>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/pointwise.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

void require_images(const Tensor& x, int64_t channels) {
  if (x.dim() != 4 || x.size(1) != channels) {
    throw bad_input("a layer needs [samples, {}, height, width]", channels);
  }
}

void require_poolable(const Tensor& x, const kernels::PoolOptions& options) {
  if (x.dim() != 4 || x.size(2) == 0 || x.size(3) == 0) {
    throw bad_input("pooling needs [samples, channels, height, width]");
  }
  constexpr Range sizes{1, 1 << 16};
  if (!sizes.contains(options.size) || !sizes.contains(options.stride) || options.padding < 0 ||
      options.padding > options.size / 2 ||
      options.size > std::min(x.size(2), x.size(3)) + 2 * options.padding) {
    throw bad_input("windows of size {}, stride {} and padding {} cannot pool an image of {} × {} pixels",
                    options.size, options.stride, options.padding, x.size(2), x.size(3));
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

Convolution::Convolution(ParameterRef weight, const ParameterSpec& filters, int64_t stride)
    : inputs_{filters.shape[1], filters.split && filters.split->axis == 1},
      outputs_{filters.shape[0], filters.split && filters.split->axis == 0},
      size_(filters.shape[2]),
      stride_(stride),
      weight_(weight) {}

Tensor Convolution::operator()(const Tensor& x, const Context& context) const {
  const Shape filters = context.parameters->shape(weight_);
  require_images(x, filters[1]);
  const auto side = [&](int axis) { return (x.size(axis) + size_ / 2 * 2 - size_) / stride_ + 1; };
  const Shape output_shape{x.size(0), filters[0], side(2), side(3)};
  const bool sums_output = inputs_.is_divided && context.tensor.parts > 1;
  const bool keeps_share = sums_output && outputs_.is_divided;
  const bool sums_gradient = !inputs_.is_divided && outputs_.is_divided;
  const Range local = keeps_share ? outputs_.features().share(context.tensor) : Range{0, output_shape[1]};
  if (CostTracer* trace = context.trace) {
    const int64_t copies = context.kernels->convolution_copies(x) *
                           (x.numel() + element_count(output_shape) + element_count(filters));
    // In fp64, LibTorch unfolds the input.
    const int64_t unfolded = x.scalar_type() == at::kDouble
                                 ? element_count(output_shape) / output_shape[1] * filters[1] * size_ * size_
                                 : 0;
    Operation operation{
        .inputs = {x},
        .output = {output_shape[0], local.size(), output_shape[2], output_shape[3]},
        .saves_inputs = true,
        .weight = weight_,
        .flops = 2 * static_cast<double>(element_count(output_shape)) *
                 static_cast<double>(filters[1] * size_ * size_),
        .scratch_bytes = (copies + unfolded) * static_cast<int64_t>(c10::elementSize(kernels::wide_type(x)))};
    if (sums_output) {
      operation.forward_collective = {CollectiveKind::all_reduce, trace->bytes(output_shape)};
    }
    if (keeps_share) {
      operation.backward_collective = operation.forward_collective;
    }
    if (sums_gradient) {
      operation.backward_collective = {CollectiveKind::all_reduce, trace->bytes(x.sizes().vec())};
    }
    return trace->record(operation);
  }

  const Tensor input = operand(x);
  const Tensor y = context.kernels->convolve(input, context.parameters->weight(weight_), stride_);
  if (sums_output) {
    sum_over_tensor_group(y, context).wait();
  }

  const bool needs_dx = x.requires_grad() || sums_gradient;
  return with_backward(
      {x}, keeps_share ? y.slice(1, local.begin, local.end).clone(at::MemoryFormat::Contiguous) : y,
      [=, *this](Tensor dy) {
        if (keeps_share) {
          const Tensor full = dy.new_zeros(output_shape);
          full.slice(1, local.begin, local.end).copy_(dy);
          sum_over_tensor_group(full, context).wait();
          dy = full;
        }
        const auto [dx, dweight] = context.kernels->convolve_backward(
            dy, input, context.parameters->weight(weight_), stride_, needs_dx);
        const parallel::Work summed = sums_gradient ? sum_over_tensor_group(dx, context) : parallel::Work();
        if (context.parameters->is_trained(weight_)) {
          context.parameters->gradient(weight_).add_(dweight);
        }
        summed.wait();
        return std::vector{dx};
      });
}

BatchNorm::BatchNorm(const Scope& scope, Channels channels, double epsilon)
    : epsilon_(epsilon),
      weight_(scope.parameter("weight", {channels.count}, {.mean = 1}, split_of(channels, 0))),
      bias_(scope.parameter("bias", {channels.count}, {}, split_of(channels, 0))),
      mean_(scope.statistic("running_mean", {channels.count}, 0, split_of(channels, 0))),
      variance_(scope.statistic("running_var", {channels.count}, 1, split_of(channels, 0))) {}

Tensor BatchNorm::operator()(const Tensor& x, const Context& context) const {
  return normalise(x, /*with_relu=*/false, context);
}

Tensor BatchNorm::rectified(const Tensor& x, const Context& context) const {
  if (context.trace == nullptr && context.training) {
    return normalise(x, /*with_relu=*/true, context);
  }
  return activate(Activation::relu, (*this)(x, context), context);
}

Tensor BatchNorm::normalise(const Tensor& x, bool with_relu, const Context& context) const {
  if (CostTracer* trace = context.trace) {
    const ModelSpec& spec = context.parameters->spec();
    require_images(x, context.parameters->shape(mean_)[0]);
    trace->use_once(spec.parameters[mean_.first].name);
    const int64_t statistics = 2 * x.size(1) * ceil_div(x.size(0), spec.sample_group);
    return trace->record({.inputs = {x},
                          .output = x.sizes().vec(),
                          .saves_inputs = true,
                          .weight = mean_,
                          .saved_bytes = statistics * element_bytes(master_of(spec.precision)),
                          .scratch_bytes = trace->bytes(x.sizes().vec())});
  }
  const Parameters* parameters = context.parameters;
  const auto value = [=](ParameterRef parameter) { return kernels::wide(parameters->weight(parameter)); };
  const auto filled = [channels = x.size(1), type = x.options().dtype(kernels::wide_type(x))](double number) {
    return at::full({channels}, number, type);
  };
  const auto weight = [=, *this] { return weight_ ? value(weight_) : filled(1); };
  const auto gradient = [=](ParameterRef parameter) {
    return parameter ? parameters->gradient(parameter) : filled(0);
  };
  const Tensor bias = bias_ ? value(bias_) : filled(0);
  if (!context.training) {
    return std::get<0>(
        at::native_batch_norm(x, weight(), bias, value(mean_), value(variance_), false, 0, epsilon_));
  }

  const kernels::BatchNormOptions options{parameters->spec().sample_group, epsilon_, with_relu};
  const Tensor input = operand(x);
  const auto [y, statistics] = context.kernels->batch_norm(input, weight(), bias, options);
  // The statistics are added in backward, which runs once however often forward does.
  return with_backward(
      {x}, y,
      [=, *this, saved = kernels::Normalised{with_relu ? y : Tensor(), statistics}](const Tensor& dy) {
        for (int64_t group = 0; group < saved.statistics.size(0); ++group) {
          const int64_t samples = std::min(options.group, dy.size(0) - group * options.group);
          const auto count = static_cast<double>(samples * dy.size(2) * dy.size(3));
          parameters->gradient(mean_).add_(saved.statistics[group][0]);
          parameters->gradient(variance_).add_(
              saved.statistics[group][1].pow(-2).sub_(epsilon_).clamp_min_(0),
              count / std::max(1.0, count - 1));
        }
        return std::vector{context.kernels->batch_norm_backward(dy, input, saved, weight(), gradient(weight_),
                                                                gradient(bias_), options)};
      });
}

Tensor max_pool(const Tensor& x, const kernels::PoolOptions& options, const Context& context) {
  require_poolable(x, options);
  if (CostTracer* trace = context.trace) {
    const Shape shape{x.size(0), x.size(1), options.output_side(x.size(2)), options.output_side(x.size(3))};
    return trace->record({.inputs = {x},
                          .output = shape,
                          .saves_inputs = true,
                          .saved_bytes = element_count(shape) * static_cast<int64_t>(sizeof(int64_t))});
  }
  const Tensor input = operand(x);
  const kernels::Pooled pooled = context.kernels->max_pool(input, options);
  return with_backward({x}, pooled.output, [=, indices = pooled.indices](const Tensor& dy) {
    return std::vector{context.kernels->max_pool_backward(dy, input, indices, options)};
  });
}

Tensor max_pool(const Tensor& x, const Context& context) {
  return max_pool(x, {.size = 3, .stride = 2, .padding = 1}, context);
}

Tensor mean_pool(const Tensor& x, const Context& context) {
  if (context.trace == nullptr) {
    return x.mean({2, 3});
  }
  return context.trace->record({.inputs = {x}, .output = {x.size(0), x.size(1)}});
}

}  // namespace braid
