// The tuned max pooling. It reduces each row of windows in two steps, down and then across.
#include <ATen/ops/empty.h>

#include <vector>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// Candidates for the largest pixel, with their indices in the plane.
struct Maxima {
  explicit Maxima(int64_t count) : values(count, -INFINITY), indices(count, INT32_MAX) {}

  std::vector<float> values;
  std::vector<int32_t> indices;
};

// As in LibTorch, a NaN beats any number, and the first of equal pixels wins.
constexpr bool beats(float value, int32_t index, float best, int32_t best_index) {
  return (value > best) | (value != value) | ((value == best) & (index < best_index));
}

// One thread's working memory for planes of one size.
class PlanePooler {
 public:
  PlanePooler(int64_t height, int64_t width, const PoolOptions& options)
      : height_(height),
        width_(width),
        options_(options),
        columns_(width + 2 * options.padding),
        windows_(width + 2 * options.padding - options.size + 1) {}

  template <class T>
  void pool(T* out, int64_t* indices, const T* plane) {
    const int64_t outputs = options_.output_side(width_);
    for (int64_t row = 0; row < options_.output_side(height_); ++row, out += outputs, indices += outputs) {
      const int64_t top = row * options_.stride - options_.padding;
      reduce_down(plane, intersect({top, top + options_.size}, {0, height_}));
      reduce_across();
      // A constant stride lets the compiler shuffle instead of gathering.
      if (options_.stride == 2) {
        store(out, indices, outputs, 2);
      } else {
        store(out, indices, outputs, options_.stride);
      }
    }
  }

 private:
  template <class T>
  void reduce_down(const T* plane, Range rows) {
    float* values = columns_.values.data() + options_.padding;
    int32_t* indices = columns_.indices.data() + options_.padding;
    const auto width = static_cast<int32_t>(width_);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const T* line = plane + row * width;
      const auto first = static_cast<int32_t>(row * width);
      const bool is_first = row == rows.begin;
#pragma omp simd
      for (int32_t i = 0; i < width; ++i) {
        keep_better(values[i], indices[i], line[i], first + i, is_first);
      }
    }
  }

  // It takes the windows at every column, as contiguous loads are cheaper than what a stride would skip.
  void reduce_across() {
    float* values = windows_.values.data();
    int32_t* indices = windows_.indices.data();
    const int64_t count = std::ssize(windows_.values);
    for (int64_t offset = 0; offset < options_.size; ++offset) {
      const float* other_values = columns_.values.data() + offset;
      const int32_t* other_indices = columns_.indices.data() + offset;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        keep_better(values[i], indices[i], other_values[i], other_indices[i], offset == 0);
      }
    }
  }

  static void keep_better(float& best, int32_t& best_index, float value, int32_t index, bool is_first) {
    const bool wins = is_first | beats(value, index, best, best_index);
    best = wins ? value : best;
    best_index = wins ? index : best_index;
  }

  template <class T>
  void store(T* out, int64_t* out_indices, int64_t count, int64_t stride) const {
    const float* values = windows_.values.data();
    const int32_t* indices = windows_.indices.data();
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      out[i] = values[i * stride];
      out_indices[i] = indices[i * stride];
    }
  }

  int64_t height_;
  int64_t width_;
  PoolOptions options_;
  Maxima columns_;  // With the padding, which never wins.
  Maxima windows_;
};

}  // namespace

Pooled CpuKernels::max_pool(const Tensor& x, const PoolOptions& options) const {
  const int64_t planes = x.size(0) * x.size(1);
  const int64_t pixels = x.size(2) * x.size(3);
  if (pixels >= INT32_MAX) {
    return Kernels::max_pool(x, options);
  }
  const std::array shape = {x.size(0), x.size(1), options.output_side(x.size(2)),
                            options.output_side(x.size(3))};
  Pooled pooled{x.new_empty(shape), at::empty(shape, at::kLong)};
  const int64_t outputs = shape[2] * shape[3];
  cpu::run(x, cpu::threads_for(planes, pixels), [&](auto target, Share share) {
    PlanePooler pooler(x.size(2), x.size(3), options);
    const Range mine = split(planes, share);
    for (int64_t plane = mine.begin; plane < mine.end; ++plane) {
      pooler.pool(target.data(pooled.output) + plane * outputs,
                  pooled.indices.data_ptr<int64_t>() + plane * outputs, target.data(x) + plane * pixels);
    }
  });
  return pooled;
}

}  // namespace braid::kernels
