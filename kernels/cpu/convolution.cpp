#include "kernels/cpu/convolution.h"

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid {
namespace {

using at::Tensor;
using cpu::ConvolutionShape;

int64_t strip() { return int64_t{2} * cpu::vector_lanes(); }

int64_t per_word(const Tensor& x) { return x.scalar_type() == at::kFloat ? 1 : 2; }

ConvolutionShape shape_of(const Tensor& x, const Tensor& filters, int64_t stride) {
  return {x.size(1), filters.size(0), x.size(2), x.size(3), filters.size(2), stride, strip()};
}

// Braid's own convolution is faster than oneDNN's. But each thread needs an image of its own, and has its own
// sums of the filters' gradient, which should not outweigh the images.
bool suits_own(const Tensor& x, const Tensor& filters) {
  const int threads = at::get_num_threads();
  return cpu::has_own_products(x) && filters.numel() > 0 && x.size(0) >= threads &&
         threads * filters[0].numel() * round_up(filters.size(0), strip()) <= 2 * x.numel() / per_word(x);
}

// [..., depth, columns] in words, padded with zeros.
Tensor in_words(const Tensor& matrices) {
  if (per_word(matrices) == 1) return matrices;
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
template <class T>
class Images {
 public:
  Images(const Tensor& images, float* spare)
      : data_(static_cast<T*>(images.data_ptr())),
        channels_(images.size(1)),
        plane_(images.size(2) * images.size(3)),
        size_(channels_ * plane_),
        spare_(spare) {}

  // A word has neighbouring channels.
  float* across_channels(int64_t sample) const {
    if constexpr (std::is_same_v<T, float>) return image(sample);
    for (int64_t channel = 0; channel < channels_; channel += 2) {
      join(spare_ + channel / 2 * plane_, image(sample) + channel * plane_, plane_, channel + 1 < channels_);
    }
    return spare_;
  }

  // A word has the first of `samples`, and the next if there is one.
  float* across_samples(Range samples) const {
    if constexpr (std::is_same_v<T, float>) return image(samples.begin);
    join(spare_, image(samples.begin), size_, samples.size() > 1);
    return spare_;
  }

  // `make` is given the floats to fill.
  template <class Make>
  void write(int64_t sample, const Make& make) const {
    T* out = image(sample);
    if constexpr (std::is_same_v<T, float>) return make(out);
    make(spare_);
#pragma omp simd
    for (int64_t i = 0; i < size_; ++i) out[i] = spare_[i];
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
  const Tensor workspace = space(shape.workspace_floats());
  const Tensor inputs = space(spares * x[0].numel());
  const Tensor outputs = space(spares * shape.outputs * shape.pixels());
  cpu::run_products(x, threads, [&]<class Target>(Target /*target*/, Share share) {
    if constexpr (Target::has_own_products) {
      const int thread = share.index;
      const auto spare = [&](const Tensor& all) { return spares > 0 ? entry(all, thread) : nullptr; };
      body(typename Target::Multiplier(),
           Part{thread, split(x.size(0), share), entry(workspace, thread), spare(inputs), spare(outputs)});
    }
  });
}

}  // namespace

Tensor CpuKernels::convolve(const Tensor& x, const Tensor& filters, int64_t stride) const {
  if (!suits_own(x, filters)) return Kernels::convolve(x, filters, stride);
  const ConvolutionShape shape = shape_of(x, filters, stride);
  ConvolutionShape of_words = shape;
  of_words.inputs = ceil_div(shape.inputs, per_word(x));
  const Tensor packed = in_strips(in_words(filters.permute({2, 3, 1, 0})).flatten(0, 2));
  Tensor y = x.new_empty({x.size(0), shape.outputs, shape.made(shape.height), shape.made(shape.width)});
  for_parts(x, shape, [&]<class Multiplier>(Multiplier /*multiplier*/, const Part& part) {
    const cpu::DirectConvolution<Multiplier> convolution(of_words, part.workspace);
    const Images<typename Multiplier::Element> inputs(x, part.spare_inputs);
    const Images<typename Multiplier::Element> outputs(y, part.spare_outputs);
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
  if (!suits_own(x, filters)) return Kernels::convolve_backward(dy, x, filters, stride, needs_dx);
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
    using Access = Images<typename Multiplier::Element>;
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
  return {dx, sums.sum(0).permute({0, 4, 3, 1, 2}).flatten(0, 1).narrow(0, 0, shape.outputs)};
}

}  // namespace braid
