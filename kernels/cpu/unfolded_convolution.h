// Convolution as matrix products with the unfolded input (im2col), for small images under many filters.
//
// The filters are operands as they lie, and all samples share each product. Samples come last within it, so
// that unfolding copies long runs. It takes an eighth of the input channels at a time, to bound its memory.
#pragma once

#include "kernels/kernels.h"

namespace braid::kernels::cpu {

/// These are `Kernels::convolve` and its backward, with the products of `kernels`.
at::Tensor convolve_unfolded(const Kernels& kernels, const at::Tensor& x, const at::Tensor& filters,
                             int64_t stride);
ConvolutionGradients convolve_unfolded_backward(const Kernels& kernels, const at::Tensor& dy,
                                                const at::Tensor& x, const at::Tensor& filters,
                                                int64_t stride, bool needs_dx);

}  // namespace braid::kernels::cpu
