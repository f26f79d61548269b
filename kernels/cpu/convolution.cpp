#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/direct_convolution.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/unfolded_convolution.h"
#include "kernels/cpu/winograd_convolution.h"

namespace braid::kernels {
namespace {

using at::Tensor;
using cpu::ConvolutionShape;

int64_t strip() { return int64_t{2} * cpu::vector_lanes(); }

int64_t per_word(const Tensor& x) { return x.scalar_type() == at::kFloat ? 1 : 2; }

ConvolutionShape shape_of(const Tensor& x, const Tensor& filters, int64_t stride) {
  return {x.size(1), filters.size(0), x.size(2), x.size(3), filters.size(2), stride, strip()};
}

// LibTorch's bf16 convolutions are oneDNN's, which use AMX. Other narrow ones are slow.
bool libtorch_needs_wide(const Tensor& x) {
  return x.scalar_type() == at::kHalf || (x.scalar_type() == at::kBFloat16 && !cpu::multiplies_tiles());
}

// With AMX, oneDNN gives wrong results for some images that are smaller than the filter, at a long stride.
bool must_avoid_amx(const Tensor& x, const Tensor& filters, int64_t stride) {
  return x.scalar_type() == at::kBFloat16 && cpu::multiplies_tiles() &&
         (stride > 2 || std::min(x.size(2), x.size(3)) < filters.size(2));
}

// In a direct convolution, each thread has its own sums of the filters' gradient.
bool filters_outweigh_images(const Tensor& x, const Tensor& filters) {
  return at::get_num_threads() * filters[0].numel() * round_up(filters.size(0), strip()) >
         2 * x.numel() / per_word(x);
}

// Braid's own convolution is faster than oneDNN's. But each thread needs an image of its own.
bool suits_own(const Tensor& x, const Tensor& filters) {
  return cpu::has_own_products(x) && filters.numel() > 0 && x.size(0) >= at::get_num_threads() &&
         !filters_outweigh_images(x, filters);
}

// Each thread sums a whole strip for each pixel, however few channels the input has.
bool input_gradient_outgrows_scratch(const Tensor& dy, const Tensor& x) {
  return at::get_num_threads() * x.size(2) * x.size(3) * strip() > x.numel() + dy.numel();
}

// The plain kernel would widen these to fp32, at half the speed.
bool suits_unfolding(const Tensor& x, const Tensor& filters) {
  return x.scalar_type() == at::kBFloat16 && cpu::has_own_products(x) && x.numel() > 0 &&
         filters.numel() > 0 && filters_outweigh_images(x, filters);
}

// [..., depth, columns] as [..., strips, depth, strip], padded with zeros.
Tensor in_strips(const Tensor& matrices) {
  const int64_t padding = round_up(matrices.size(-1), strip()) - matrices.size(-1);
  return at::constant_pad_nd(matrices, {0, padding})
      .unflatten(-1, {-1, strip()})
      .transpose(-2, -3)
      .contiguous();
}

float* entry(const Tensor& tensor, int64_t index) {
  return tensor.data_ptr<float>() + index * tensor.stride(0);
}

template <class T>
cpu::Images<T> images_of(const Tensor& x) {
  return {static_cast<T*>(x.data_ptr()), x.size(1), x.size(2) * x.size(3)};
}

// Calls `body(multiplier, share)` on each thread.
template <class Body>
void with_multiplier(const Tensor& x, const Body& body) {
  cpu::run(x, at::get_num_threads(), [&]<class Target>(Target /*target*/, Share share) {
    if constexpr (Target::has_own_products) {
      body(typename Target::Multiplier(), share);
    }
  });
}

// Calls `body(multiplier, share, workspace)` on each thread.
template <class Body>
void with_workspaces(const Tensor& x, int64_t floats, const Body& body) {
  const Tensor workspaces = at::empty({at::get_num_threads(), floats}, at::kFloat);
  with_multiplier(
      x, [&](auto multiplier, Share share) { body(multiplier, share, entry(workspaces, share.index)); });
}

// `filters` is [results' channels, sources' channels, size, size], and its last two axes are contiguous.
void convolve_directly(const Tensor& results, const Tensor& sources, const Tensor& filters,
                       const cpu::ConvolutionPlan& plan) {
  const Tensor packed = at::empty({ceil_div(filters.size(0), strip()), plan.depth(), strip()}, at::kFloat);
  with_multiplier(filters, [&]<class Multiplier>(Multiplier, Share share) {
    using T = typename Multiplier::Element;
    const cpu::FilterView<T> view{.data = static_cast<const T*>(filters.const_data_ptr()),
                                  .results = filters.size(0),
                                  .result_step = filters.stride(0),
                                  .sources = filters.size(1),
                                  .source_step = filters.stride(1)};
    cpu::DirectConvolution<Multiplier>::pack(entry(packed, 0), plan, view, split(packed.size(0), share));
  });
  const int64_t floats = cpu::direct_workspace_floats(plan, results.size(2) * results.size(3), strip());
  with_workspaces(sources, floats, [&]<class Multiplier>(Multiplier, Share share, float* workspace) {
    using T = typename Multiplier::Element;
    cpu::DirectConvolution<Multiplier>(plan, workspace)
        .convolve(images_of<T>(results), images_of<T>(sources), entry(packed, 0),
                  split(sources.size(0), share));
  });
}

// Adds up [parts, strips, taps, inputs, strip] as filters.
Tensor filters_from_strips(const Tensor& strips, const ConvolutionShape& shape) {
  Tensor filters = strips.new_empty({shape.outputs, shape.inputs, shape.size, shape.size});
  const auto from = strips.accessor<const float, 5>();
  const int64_t taps = from.size(2);
  const int64_t filter = shape.inputs * taps;
  cpu::on_threads(cpu::threads_for(shape.inputs, strips.numel() / shape.inputs), [&](Share share) {
    const Range inputs = split(shape.inputs, share);
    for (int64_t first = 0; first < shape.outputs; first += shape.strip) {
      const int64_t columns = std::min(shape.strip, shape.outputs - first);
      float* out = entry(filters, first);
      for (int64_t place = inputs.begin * taps; place < inputs.end * taps; ++place) {
        for (int64_t part = 0; part < from.size(0); ++part) {
          const float* in = from[part][first / shape.strip][place % taps][place / taps].data();
          for (int64_t column = 0; column < columns; ++column) {
            out[column * filter + place] = part == 0 ? in[column] : out[column * filter + place] + in[column];
          }
        }
      }
    }
  });
  return filters;
}

Tensor direct_filter_gradient(const Tensor& dy, const Tensor& x, const ConvolutionShape& shape) {
  const cpu::ConvolutionPlan plan{.source = shape.input()};
  const Tensor sums = x.new_zeros({at::get_num_threads(), ceil_div(shape.outputs, strip()),
                                   shape.size * shape.size, shape.inputs, strip()},
                                  at::kFloat);
  const int64_t floats = cpu::direct_workspace_floats(plan, shape.pixels(), strip());
  with_workspaces(x, floats, [&]<class Multiplier>(Multiplier, Share share, float* workspace) {
    using T = typename Multiplier::Element;
    cpu::DirectConvolution<Multiplier>(plan, workspace)
        .add_filter_gradient(entry(sums, share.index), shape, images_of<T>(dy), images_of<T>(x),
                             split(x.size(0), share));
  });
  return filters_from_strips(sums, shape);
}

// In bf16, rounding the terms would double the error. They must also fit the scratch memory that a layer
// declares, so a few images under many filters are convolved directly.
bool suits_winograd(const Tensor& x, const Tensor& filters, int64_t stride) {
  const ConvolutionShape shape = shape_of(x, filters, stride);
  const int threads = at::get_num_threads();
  if (!suits_own(x, filters) || x.scalar_type() != at::kFloat || shape.size != 3 || stride != 1 ||
      shape.height % 2 != 0 || shape.width % 2 != 0 || shape.inputs % 16 != 0 || shape.outputs % 16 != 0) {
    return false;
  }
  ConvolutionShape widest = shape;
  widest.inputs = widest.outputs = std::max(shape.inputs, shape.outputs);
  const int64_t floats = threads * cpu::WinogradSizes{widest}.workspace_floats() +
                         (threads + 2) * cpu::WinogradSizes{shape}.filter_floats();
  return floats <= x.size(0) * shape.pixels() * (shape.inputs + shape.outputs) * 3 / 2;
}

// [16, 9], from a filter's taps to its terms.
Tensor taps_to_terms() {
  const Tensor side = at::tensor({2.F, 0.F, 0.F, 1.F, 1.F, 1.F, 1.F, -1.F, 1.F, 0.F, 0.F, 2.F}).mul(0.5);
  return side.view({4, 1, 3, 1}).mul(side.view({1, 4, 1, 3})).view({16, 9});
}

// Calls `body(convolution, share)` on each thread.
template <class Body>
void with_winograd(const Tensor& x, cpu::WinogradSizes sizes, const Body& body) {
  with_workspaces(x, sizes.workspace_floats(),
                  [&]<class Multiplier>(Multiplier, Share share, float* workspace) {
                    if constexpr (Multiplier::per_word == 1) {
                      body(cpu::WinogradConvolution<Multiplier>(sizes, workspace), share);
                    }
                  });
}

Tensor winograd_convolve(const Tensor& x, const Tensor& filters) {
  const Tensor terms = taps_to_terms().mm(in_strips(filters.permute({2, 3, 1, 0})).view({9, -1}));
  Tensor y = x.new_empty({x.size(0), filters.size(0), x.size(2), x.size(3)});
  with_winograd(x, {shape_of(x, filters, 1)}, [&](const auto& convolution, Share share) {
    convolution.forward(images_of<float>(y), images_of<float>(x), entry(terms, 0), split(x.size(0), share));
  });
  return y;
}

Tensor winograd_filter_gradient(const Tensor& dy, const Tensor& x, const Tensor& filters) {
  const cpu::WinogradSizes sizes{shape_of(x, filters, 1)};
  const Tensor sums = x.new_zeros({at::get_num_threads(), sizes.filter_floats()});
  with_winograd(x, sizes, [&](const auto& convolution, Share share) {
    convolution.add_filter_gradient(entry(sums, share.index), images_of<float>(dy), images_of<float>(x),
                                    split(x.size(0), share));
  });
  const Tensor taps = taps_to_terms().t().mm(sums.sum(0).view({cpu::WinogradSizes::terms, -1}));
  return filters_from_strips(taps.view({1, 9, -1, x.size(1), strip()}).transpose(1, 2), sizes.shape);
}

}  // namespace

Tensor CpuKernels::for_convolving(const Tensor& x) const { return libtorch_needs_wide(x) ? wide(x) : x; }

int64_t CpuKernels::convolution_copies(const Tensor& x) const {
  return Kernels::convolution_copies(x) + (libtorch_needs_wide(x) && !cpu::has_own_products(x) ? 1 : 0);
}

Tensor CpuKernels::convolve(const Tensor& x, const Tensor& filters, int64_t stride) const {
  if (must_avoid_amx(x, filters, stride)) {
    return convolve(wide(x), wide(filters), stride).to(x.scalar_type());
  }
  if (suits_winograd(x, filters, stride)) {
    return winograd_convolve(x, filters);
  }
  if (suits_unfolding(x, filters)) {
    return cpu::convolve_unfolded(*this, x, filters, stride);
  }
  if (!suits_own(x, filters)) {
    return Kernels::convolve(x, filters, stride);
  }
  const ConvolutionShape shape = shape_of(x, filters, stride);
  Tensor y = x.new_empty(
      {x.size(0), shape.outputs, shape.output_side(shape.height), shape.output_side(shape.width)});
  convolve_directly(y, x, filters.contiguous(), cpu::forward_plan(shape, per_word(x)));
  return y;
}

ConvolutionGradients CpuKernels::convolve_backward(const Tensor& dy, const Tensor& x, const Tensor& filters,
                                                   int64_t stride, bool needs_dx) const {
  if (must_avoid_amx(x, filters, stride)) {
    const auto [dx, dfilters] = convolve_backward(wide(dy), wide(x), wide(filters), stride, needs_dx);
    return {needs_dx ? dx.to(x.scalar_type()) : dx, dfilters};
  }
  if (suits_winograd(x, filters, stride)) {
    // The input's gradient is a convolution too, with the filters flipped.
    return {needs_dx ? winograd_convolve(dy, filters.transpose(0, 1).flip({2, 3})) : Tensor(),
            winograd_filter_gradient(dy, x, filters)};
  }
  if (suits_unfolding(x, filters)) {
    return cpu::convolve_unfolded_backward(*this, dy, x, filters, stride, needs_dx);
  }
  if (!suits_own(x, filters) || (needs_dx && input_gradient_outgrows_scratch(dy, x))) {
    return Kernels::convolve_backward(dy, x, filters, stride, needs_dx);
  }
  const ConvolutionShape shape = shape_of(x, filters, stride);
  Tensor dx;
  if (needs_dx) {
    dx = x.new_empty(x.sizes());
    convolve_directly(dx, dy, filters.contiguous().transpose(0, 1),
                      cpu::input_gradient_plan(shape, per_word(x)));
  }
  return {dx, direct_filter_gradient(dy, x, shape)};
}

}  // namespace braid::kernels
