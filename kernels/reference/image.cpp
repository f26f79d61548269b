// The plain kernels of image models.
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "kernels/kernels.h"

namespace braid::kernels {
namespace {

using at::Tensor;

Tensor joined(const std::vector<Tensor>& groups) { return groups.size() == 1 ? groups[0] : at::cat(groups); }

}  // namespace

// Most CPUs convolve narrow types many times slower than they widen them.
Tensor Kernels::for_convolving(const Tensor& x) const { return x.is_cpu() ? wide(x) : x; }

Tensor Kernels::convolve(const Tensor& x, const Tensor& filters, int64_t stride) const {
  const int64_t padding = filters.size(2) / 2;
  return at::convolution(for_convolving(x), for_convolving(filters), {}, {stride, stride}, {padding, padding},
                         {1, 1}, false, {0, 0}, 1)
      .to(x.scalar_type())
      .contiguous();
}

ConvolutionGradients Kernels::convolve_backward(const Tensor& dy, const Tensor& x, const Tensor& filters,
                                                int64_t stride, bool needs_dx) const {
  const int64_t padding = filters.size(2) / 2;
  const auto [dx, dfilters, dbias] = at::convolution_backward(
      for_convolving(dy), for_convolving(x), for_convolving(filters), {}, {stride, stride},
      {padding, padding}, {1, 1}, false, {0, 0}, 1, {needs_dx, true, false});
  return {needs_dx ? dx.to(x.scalar_type()).contiguous() : Tensor(), dfilters};
}

Pooled Kernels::max_pool(const Tensor& x, const PoolOptions& options) const {
  const auto [output, indices] =
      at::max_pool2d_with_indices(x, options.size, options.stride, options.padding);
  return {output.contiguous(), indices.contiguous()};
}

Tensor Kernels::max_pool_backward(const Tensor& dy, const Tensor& x, const Tensor& indices,
                                  const PoolOptions& options) const {
  return at::max_pool2d_with_indices_backward(dy, x, options.size, options.stride, options.padding, 1, false,
                                              indices)
      .contiguous();
}

Normalised Kernels::batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                               const BatchNormOptions& options) const {
  std::vector<Tensor> groups = x.split(options.group);
  const Tensor statistics = weight.new_empty({std::ssize(groups), 2, x.size(1)});
  for (int64_t i = 0; i < std::ssize(groups); ++i) {
    const auto [output, mean, inverse_deviation] =
        at::native_batch_norm(groups[i], weight, bias, {}, {}, true, 0, options.epsilon);
    groups[i] = options.rectifies ? output.relu_() : output;
    statistics[i][0].copy_(mean);
    statistics[i][1].copy_(inverse_deviation);
  }
  return {joined(groups), statistics};
}

Tensor Kernels::batch_norm_backward(const Tensor& dy, const Tensor& x, const Normalised& made,
                                    const Tensor& weight, const Tensor& weight_gradient,
                                    const Tensor& bias_gradient, const BatchNormOptions& options) const {
  const std::vector<Tensor> inputs = x.split(options.group);
  std::vector<Tensor> groups =
      (options.rectifies ? at::threshold_backward(dy, made.output, 0) : dy).split(options.group);
  for (int64_t i = 0; i < std::ssize(groups); ++i) {
    // On a GPU, LibTorch rounds each term of the weight's gradient to the type of its inputs.
    const auto [dx, dweight, dbias] = at::native_batch_norm_backward(
        wide(groups[i]), wide(inputs[i]), weight, {}, {}, made.statistics[i][0], made.statistics[i][1], true,
        options.epsilon, {true, true, true});
    groups[i] = dx.to(x.scalar_type());
    weight_gradient.add_(dweight);
    bias_gradient.add_(dbias);
  }
  return joined(groups);
}

}  // namespace braid::kernels
