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

// The plain kernel would widen these to fp32, at half the speed.
bool suits_unfolding(const Tensor& x, const Tensor& filters) {
  return x.scalar_type() == at::kBFloat16 && cpu::has_own_products(x) && x.numel() > 0 &&
         filters.numel() > 0 && filters_outweigh_images(x, filters);
}

// [..., depth, columns] in words, padded with zeros.
Tensor in_words(const Tensor& matrices) {
  if (per_word(matrices) == 1) {
    return matrices;
  }
  const Tensor pairs = at::constant_pad_nd(matrices, {0, 0, 0, matrices.size(-2) % 2}).unflatten(-2, {-1, 2});
  return pairs.transpose(-1, -2).clone(at::MemoryFormat::Contiguous).view(at::kFloat).squeeze(-1);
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

// One thread's access to a tensor's images as words or floats. bf16 ones pass through `spare`.
template <class Multiplier>
class Images {
 public:
  using T = typename Multiplier::Element;

  Images(const Tensor& images, float* spare)
      : data_(static_cast<T*>(images.data_ptr())),
        channels_(images.size(1)),
        plane_(images.size(2) * images.size(3)),
        size_(channels_ * plane_),
        spare_(spare) {}

  // A word has neighbouring channels.
  float* across_channels(int64_t sample) const {
    if constexpr (std::is_same_v<T, float>) {
      return image(sample);
    }
    for (int64_t channel = 0; channel < channels_; channel += 2) {
      join(spare_ + channel / 2 * plane_, image(sample) + channel * plane_, plane_, channel + 1 < channels_);
    }
    return spare_;
  }

  // A word has the first of `samples`, and the next if there is one.
  float* across_samples(Range samples) const {
    if constexpr (std::is_same_v<T, float>) {
      return image(samples.begin);
    }
    join(spare_, image(samples.begin), size_, samples.size() > 1);
    return spare_;
  }

  // `make` is given the floats to fill.
  template <class Make>
  void write(int64_t sample, const Make& make) const {
    T* out = image(sample);
    if constexpr (std::is_same_v<T, float>) {
      return make(out);
    }
    make(spare_);
    cpu::for_each(cpu::Target<T, Multiplier::lanes, Multiplier>(), size_,
                  [out, in = spare_](auto at) { store(out, at, load(in, at)); });
  }

 private:
  T* image(int64_t sample) const { return data_ + sample * size_; }

  static void join(float* words, const T* first, int64_t count, bool has_second) {
    const T* second = first + (has_second ? count : 0);
    const uint32_t kept = has_second ? ~0U : 0U;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      words[i] = std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(first[i])) >> 16U |
                                      (std::bit_cast<uint32_t>(static_cast<float>(second[i])) & kept));
    }
  }

  T* data_;
  int64_t channels_;
  int64_t plane_;
  int64_t size_;
  float* spare_;
};

// What one thread works on.
struct Part {
  int thread;
  Range samples;
  float* workspace;
  float* spare_inputs;
  float* spare_outputs;
};

// Calls `body(multiplier, part)` on each thread.
template <class Body>
void for_parts(const Tensor& x, ConvolutionShape shape, const Body& body) {
  const int threads = at::get_num_threads();
  const auto space = [&](int64_t floats) {
    return at::empty({threads, round_up(floats, strip())}, at::kFloat);
  };
  const int64_t spares = per_word(x) - 1;
  const Tensor workspace = space(shape.image_floats() + shape.result_floats());
  const Tensor inputs = space(spares * x[0].numel());
  const Tensor outputs = space(spares * shape.outputs * shape.pixels());
  cpu::run(x, threads, [&]<class Target>(Target /*target*/, Share share) {
    if constexpr (Target::has_own_products) {
      const int thread = share.index;
      const auto spare = [&](const Tensor& all) { return spares > 0 ? entry(all, thread) : nullptr; };
      body(typename Target::Multiplier(),
           Part{thread, split(x.size(0), share), entry(workspace, thread), spare(inputs), spare(outputs)});
    }
  });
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
  const int threads = at::get_num_threads();
  const Tensor workspace = at::empty({threads, sizes.workspace_floats()}, at::kFloat);
  cpu::run(x, threads, [&]<class Target>(Target /*target*/, Share share) {
    if constexpr (Target::has_own_products) {
      body(cpu::WinogradConvolution<typename Target::Multiplier>(sizes, entry(workspace, share.index)),
           share);
    }
  });
}

Tensor winograd_convolve(const Tensor& x, const Tensor& filters) {
  const Tensor terms = taps_to_terms().mm(in_strips(filters.permute({2, 3, 1, 0})).view({9, -1}));
  Tensor y = x.new_empty({x.size(0), filters.size(0), x.size(2), x.size(3)});
  with_winograd(x, {shape_of(x, filters, 1)}, [&](const auto& convolution, Share share) {
    convolution.forward(entry(y, 0), entry(x, 0), entry(terms, 0), split(x.size(0), share));
  });
  return y;
}

// [strips, size, size, inputs, strip] as filters.
Tensor from_strips(const Tensor& strips, int64_t outputs) {
  return strips.permute({0, 4, 3, 1, 2}).flatten(0, 1).narrow(0, 0, outputs);
}

Tensor winograd_filter_gradient(const Tensor& dy, const Tensor& x, const Tensor& filters) {
  const cpu::WinogradSizes sizes{shape_of(x, filters, 1)};
  const Tensor sums = x.new_zeros({at::get_num_threads(), sizes.filter_floats()});
  with_winograd(x, sizes, [&](const auto& convolution, Share share) {
    convolution.add_filter_gradient(entry(sums, share.index), entry(dy, 0), entry(x, 0),
                                    split(x.size(0), share));
  });
  const Tensor taps = taps_to_terms().t().mm(sums.sum(0).view({cpu::WinogradSizes::terms, -1}));
  return from_strips(taps.view({3, 3, -1, x.size(1), strip()}).movedim(2, 0), filters.size(0));
}

}  // namespace

// LibTorch's bf16 convolutions are oneDNN's, which use AMX.
Tensor CpuKernels::for_convolving(const Tensor& x) const {
  return x.scalar_type() == at::kBFloat16 && cpu::multiplies_tiles() ? x : wide(x);
}

Tensor CpuKernels::convolve(const Tensor& x, const Tensor& filters, int64_t stride) const {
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
  ConvolutionShape of_words = shape;
  of_words.inputs = ceil_div(shape.inputs, per_word(x));
  const Tensor packed = in_strips(in_words(filters.permute({2, 3, 1, 0})).flatten(0, 2));
  Tensor y = x.new_empty({x.size(0), shape.outputs, shape.made(shape.height), shape.made(shape.width)});
  for_parts(x, shape, [&]<class Multiplier>(Multiplier /*multiplier*/, const Part& part) {
    const cpu::DirectConvolution<Multiplier> convolution(of_words, part.workspace);
    const Images<Multiplier> inputs(x, part.spare_inputs);
    const Images<Multiplier> outputs(y, part.spare_outputs);
    for (int64_t sample = part.samples.begin; sample < part.samples.end; ++sample) {
      outputs.write(sample, [&](float* out) {
        convolution.forward(out, inputs.across_channels(sample), entry(packed, 0));
      });
    }
  });
  return y;
}

ConvolutionGradients CpuKernels::convolve_backward(const Tensor& dy, const Tensor& x, const Tensor& filters,
                                                   int64_t stride, bool needs_dx) const {
  if (suits_winograd(x, filters, stride)) {
    // The input's gradient is a convolution too, with the filters flipped.
    return {needs_dx ? winograd_convolve(dy, filters.transpose(0, 1).flip({2, 3})) : Tensor(),
            winograd_filter_gradient(dy, x, filters)};
  }
  if (suits_unfolding(x, filters)) {
    return cpu::convolve_unfolded_backward(*this, dy, x, filters, stride, needs_dx);
  }
  if (!suits_own(x, filters)) {
    return Kernels::convolve_backward(dy, x, filters, stride, needs_dx);
  }
  const ConvolutionShape shape = shape_of(x, filters, stride);
  ConvolutionShape of_words = shape;
  of_words.outputs = ceil_div(shape.outputs, per_word(x));
  const Tensor packed =
      needs_dx ? in_strips(in_words(filters.permute({2, 0, 3, 1}).flatten(2, 3))) : Tensor();
  const Tensor dx = needs_dx ? x.new_empty(x.sizes()) : Tensor();
  const Tensor sums = x.new_zeros({at::get_num_threads(), ceil_div(shape.outputs, strip()), shape.size,
                                   shape.size, shape.inputs, strip()},
                                  at::kFloat);
  for_parts(x, shape, [&]<class Multiplier>(Multiplier /*multiplier*/, const Part& part) {
    using Access = Images<Multiplier>;
    const Access inputs(x, part.spare_inputs);
    const Access incoming(dy, part.spare_outputs);
    for (int64_t first = part.samples.begin; first < part.samples.end; first += Multiplier::per_word) {
      const Range some{first, std::min(part.samples.end, first + Multiplier::per_word)};
      cpu::DirectConvolution<Multiplier>(shape, part.workspace)
          .add_filter_gradient(entry(sums, part.thread), incoming.across_samples(some),
                               inputs.across_samples(some));
      for (int64_t sample = some.begin; needs_dx && sample < some.end; ++sample) {
        Access(dx, part.spare_inputs).write(sample, [&](float* out) {
          cpu::DirectConvolution<Multiplier>(of_words, part.workspace)
              .input_gradient(out, incoming.across_channels(sample), entry(packed, 0));
        });
      }
    }
  });
  return {dx, from_strips(sums.sum(0), shape.outputs)};
}

}  // namespace braid::kernels
