#include "kernels/cpu/convolution.h"

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid {
namespace {

using at::Tensor;
using cpu::ConvolutionShape;

constexpr int64_t strip = ConvolutionShape::strip;

ConvolutionShape shape_of(const Tensor& x, const Tensor& filters, int64_t stride) {
  return {x.size(1), filters.size(0), x.size(2), x.size(3), filters.size(2), stride};
}

// With AVX2, Braid's own convolution is faster than oneDNN's. But each thread needs an image of its own, and
// has its own sums of the filters' gradient, which should not outweigh the images.
bool suits_own(const Tensor& x, const Tensor& filters) {
  const int threads = at::get_num_threads();
  return cpu::vector_lanes() == 8 && x.scalar_type() == at::kFloat && filters.numel() > 0 &&
         x.size(0) >= threads &&
         threads * filters[0].numel() * round_up(filters.size(0), strip) <= 2 * x.numel();
}

// [..., depth, columns] as [..., strips, depth, strip], padded with zeros.
Tensor in_strips(const Tensor& matrices) {
  const int64_t padding = round_up(matrices.size(-1), strip) - matrices.size(-1);
  return at::constant_pad_nd(matrices, {0, padding})
      .unflatten(-1, {-1, strip})
      .transpose(-2, -3)
      .contiguous();
}

float* entry(const Tensor& tensor, int64_t index) {
  return tensor.data_ptr<float>() + index * tensor.stride(0);
}

// Calls `body(convolution, sample, thread)` for each of the images.
template <class Body>
void for_images(const Tensor& x, ConvolutionShape shape, const Body& body) {
  const int threads = at::get_num_threads();
  const Tensor workspace = x.new_empty({threads, round_up(shape.workspace_floats(), strip)});
  cpu::run(x, threads, [&]<class Target>(Target /*target*/, Share share) {
    if constexpr (std::is_same_v<Target, cpu::Target<float, 8>>) {
      const cpu::DirectConvolution convolution(shape, entry(workspace, share.index));
      const Range samples = split(x.size(0), share);
      for (int64_t sample = samples.begin; sample < samples.end; ++sample)
        body(convolution, sample, share.index);
    }
  });
}

}  // namespace

Tensor CpuKernels::convolve(const Tensor& x, const Tensor& filters, int64_t stride) const {
  if (!suits_own(x, filters)) return Kernels::convolve(x, filters, stride);
  const ConvolutionShape shape = shape_of(x, filters, stride);
  const Tensor packed = in_strips(filters.permute({2, 3, 1, 0}).flatten(0, 2));
  Tensor y = x.new_empty({x.size(0), shape.outputs, shape.made(shape.height), shape.made(shape.width)});
  for_images(x, shape, [&](const cpu::DirectConvolution& convolution, int64_t sample, int /*thread*/) {
    convolution.forward(entry(y, sample), entry(x, sample), entry(packed, 0));
  });
  return y;
}

ConvolutionGradients CpuKernels::convolve_backward(const Tensor& dy, const Tensor& x, const Tensor& filters,
                                                   int64_t stride, bool needs_dx) const {
  if (!suits_own(x, filters)) return Kernels::convolve_backward(dy, x, filters, stride, needs_dx);
  const ConvolutionShape shape = shape_of(x, filters, stride);
  const Tensor packed = needs_dx ? in_strips(filters.permute({2, 0, 3, 1}).flatten(2, 3)) : Tensor();
  const Tensor dx = needs_dx ? x.new_empty(x.sizes()) : Tensor();
  const Tensor sums = x.new_zeros(
      {at::get_num_threads(), ceil_div(shape.outputs, strip), shape.size, shape.size, shape.inputs, strip});
  for_images(x, shape, [&](const cpu::DirectConvolution& convolution, int64_t sample, int thread) {
    convolution.add_filter_gradient(entry(sums, thread), entry(dy, sample), entry(x, sample));
    if (needs_dx) convolution.input_gradient(entry(dx, sample), entry(dy, sample), entry(packed, 0));
  });
  return {dx, sums.sum(0).permute({0, 4, 3, 1, 2}).flatten(0, 1).narrow(0, 0, shape.outputs)};
}

}  // namespace braid
