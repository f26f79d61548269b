#include "kernels/cpu/unfolded_convolution.h"

#include <ATen/ops/constant_pad_nd.h>

#include "support/range.h"

namespace braid::kernels::cpu {
namespace {

using at::Tensor;

// [samples, channels, height, width] as [channels, height, width, samples], and back.
Tensor samples_last(const Tensor& images) {
  return images.flatten(1).t().contiguous().view({images.size(1), images.size(2), images.size(3), -1});
}

Tensor samples_first(const Tensor& images, at::ScalarType type) {
  return images.to(type).flatten(0, 2).t().contiguous().view(
      {-1, images.size(0), images.size(1), images.size(2)});
}

class Unfolding {
 public:
  Unfolding(const Tensor& x, const Tensor& filters, int64_t stride)
      : size_(filters.size(2)),
        stride_(stride),
        padded_(at::constant_pad_nd(samples_last(x), {0, 0, padding(), padding(), padding(), padding()})) {}

  int64_t padding() const { return size_ / 2; }
  const Tensor& padded() const { return padded_; }

  std::vector<Range> channel_groups() const {
    const int64_t channels = padded_.size(0);
    const int64_t step = size_ == 1 ? channels : ceil_div(channels, 8);
    std::vector<Range> groups;
    for (int64_t first = 0; first < channels; first += step) {
      groups.push_back({first, std::min(channels, first + step)});
    }
    return groups;
  }

  // A view of padded images as [channels, size, size, output height, output width, samples].
  Tensor windows(const Tensor& padded, Range channels) const {
    return padded.slice(0, channels.begin, channels.end)
        .unfold(1, size_, stride_)
        .unfold(2, size_, stride_)
        .permute({0, 4, 5, 1, 2, 3});
  }

  // The input's, with a row for each tap of a filter.
  Tensor matrix(Range channels) const {
    return windows(padded_, channels).contiguous().flatten(3).flatten(0, 2);
  }

  // The columns of [outputs, inputs, size, size] that meet those rows.
  Tensor taps(const Tensor& filters, Range channels) const {
    return filters.flatten(1).slice(1, channels.begin * size_ * size_, channels.end * size_ * size_);
  }

  // Adds the gradient of `matrix` to that of the padded images. Only different taps overlap.
  void fold(const Tensor& dpadded, const Tensor& dmatrix, Range channels) const {
    const Tensor sums = windows(dpadded, channels);
    const Tensor terms = dmatrix.view(sums.sizes());
    for (int64_t row = 0; row < size_; ++row) {
      for (int64_t column = 0; column < size_; ++column) {
        sums.select(1, row).select(1, column).add_(terms.select(1, row).select(1, column));
      }
    }
  }

 private:
  int64_t size_;
  int64_t stride_;
  Tensor padded_;
};

}  // namespace

Tensor convolve_unfolded(const Kernels& kernels, const Tensor& x, const Tensor& filters, int64_t stride) {
  const Unfolding input(x, filters, stride);
  const Tensor windows = input.windows(input.padded(), {0, 1});
  const Tensor y = x.new_empty({filters.size(0), windows.size(3), windows.size(4), x.size(0)}, at::kFloat);
  for (const Range channels : input.channel_groups()) {
    kernels.matmul(y.flatten(1), input.taps(filters, channels), input.matrix(channels),
                   {.accumulate = channels.begin > 0});
  }
  return samples_first(y, x.scalar_type());
}

ConvolutionGradients convolve_unfolded_backward(const Kernels& kernels, const Tensor& dy, const Tensor& x,
                                                const Tensor& filters, int64_t stride, bool needs_dx) {
  const Unfolding input(x, filters, stride);
  const Tensor incoming = samples_last(dy).flatten(1);
  const Tensor dfilters = filters.new_empty(filters.sizes(), at::kFloat);
  const Tensor dpadded = needs_dx ? x.new_zeros(input.padded().sizes(), at::kFloat) : Tensor();
  for (const Range channels : input.channel_groups()) {
    kernels.matmul(input.taps(dfilters, channels), incoming, input.matrix(channels).t(), {});
    if (!needs_dx) {
      continue;
    }
    const Tensor taps = input.taps(filters, channels);
    const Tensor dmatrix = x.new_empty({taps.size(1), incoming.size(1)}, at::kFloat);
    kernels.matmul(dmatrix, taps.t(), incoming, {});
    input.fold(dpadded, dmatrix, channels);
  }
  if (!needs_dx) {
    return {.filters = dfilters};
  }
  const Tensor dx = dpadded.narrow(1, input.padding(), x.size(2)).narrow(2, input.padding(), x.size(3));
  return {.x = samples_first(dx, x.scalar_type()), .filters = dfilters};
}

}  // namespace braid::kernels::cpu
