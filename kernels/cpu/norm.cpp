// The tuned LayerNorm and RMSNorm, and the column sums that bias gradients are.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/reductions.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// Backward recomputes these: the row is in the cache by then, and forward has less to save.
template <class T>
RowStatistics statistics_of(const T* row, int64_t width, const NormOptions& options) {
  const auto count = static_cast<float>(width);
  const float mean =
      options.centered ? cpu::sum_over(width, [=](int64_t i) -> float { return row[i]; }) / count : 0;
  const float squares = cpu::sum_over(width, [=](int64_t i) { return (row[i] - mean) * (row[i] - mean); });
  return {mean, inverse_deviation(squares / count, static_cast<float>(options.epsilon))};
}

// Calls `body(first, weight, is_key)` for each query and key head of some rows, where `first` is the index of
// its first element. The value heads go from `from` to `to` as they are.
template <class T, class Body>
void for_each_normed_head(T* to, const T* from, Range rows, const HeadNormOptions& options,
                          const Body& body) {
  const int64_t size = options.query_weight.numel();
  const int64_t normed = options.heads + options.kv_heads;
  const auto* query_weight = static_cast<const T*>(options.query_weight.data_ptr());
  const auto* key_weight = static_cast<const T*>(options.key_weight.data_ptr());
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    int64_t first = row * (normed + options.kv_heads) * size;
    for (int64_t head = 0; head < normed; ++head, first += size) {
      const bool is_key = head >= options.heads;
      body(first, is_key ? key_weight : query_weight, is_key);
    }
    std::copy_n(from + first, options.kv_heads * size, to + first);
  }
}

}  // namespace

void CpuKernels::add_column_sums(const Tensor& sums, const Tensor& x) const {
  const int64_t width = x.size(-1);
  const int64_t rows = cpu::row_count(x);
  cpu::run(x, cpu::threads_for(ceil_div(width, 64), rows * 64), [&](auto target, Share share) {
    const Range columns = split(width, share, 64);
    auto* out = sums.data_ptr<float>();
    const auto* in = target.data(x);
    for (int64_t row = 0; row < rows; ++row, in += width) {
#pragma omp simd
      for (int64_t i = columns.begin; i < columns.end; ++i) {
        out[i] += in[i];
      }
    }
  });
}

Tensor CpuKernels::norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const NormOptions& options) const {
  const int64_t width = x.size(-1);
  const Tensor shift = bias.defined() ? bias : at::zeros({width}, x.options());
  const auto weight_offset = static_cast<float>(options.weight_offset);
  Tensor y = at::empty_like(x);
  cpu::for_rows(x, [&](auto target, Range rows) {
    const auto* gain = target.data(weight);
    const auto* offset = target.data(shift);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* in = target.data(x) + row * width;
      auto* out = target.data(y) + row * width;
      const RowStatistics statistics = statistics_of(in, width, options);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        out[i] = statistics.normalised(in[i]) * (gain[i] + weight_offset) + offset[i];
      }
    }
  });
  return y;
}

Tensor CpuKernels::norm_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                 const Tensor& weight_gradient, const Tensor& bias_gradient,
                                 const Tensor& residual, const NormOptions& options) const {
  const int64_t width = x.size(-1);
  const auto count = static_cast<float>(width);
  const int threads = cpu::threads_for(cpu::row_count(x), width);
  const Tensor by_thread = at::zeros({2, threads, width}, at::kFloat);
  // Without a residual, every row adds the same zeros.
  const Tensor addends = residual.defined() ? residual : at::zeros({width}, x.options());
  const int64_t addend_stride = residual.defined() ? width : 0;
  const auto weight_offset = static_cast<float>(options.weight_offset);
  Tensor dx = at::empty_like(x);
  cpu::run(x, threads, [&](auto target, Share share) {
    const auto* gain = target.data(weight);
    float* dgain = by_thread.data_ptr<float>() + share.index * width;
    float* doffset = dgain + threads * width;
    const Range rows = split(cpu::row_count(x), share);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* in = target.data(x) + row * width;
      const auto* above = target.data(dy) + row * width;
      const auto* addend = target.data(addends) + row * addend_stride;
      auto* out = target.data(dx) + row * width;
      const RowStatistics statistics = statistics_of(in, width, options);
      const auto scaled = [=](int64_t i) -> float { return above[i] * (gain[i] + weight_offset); };
      const float common = options.centered ? cpu::sum_over(width, scaled) / count : 0;
      const float along =
          cpu::sum_over(width, [=](int64_t i) { return scaled(i) * statistics.normalised(in[i]); }) / count;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const float value = in[i];
        dgain[i] += above[i] * statistics.normalised(value);
        doffset[i] += above[i];
        out[i] = statistics.input_gradient(value, scaled(i), common, along) + addend[i];
      }
    }
  });
  add_column_sums(weight_gradient, by_thread[0]);
  if (bias_gradient.defined()) {
    add_column_sums(bias_gradient, by_thread[1]);
  }
  return dx;
}

Tensor CpuKernels::norm_heads(const Tensor& qkv, const HeadNormOptions& options) const {
  const int64_t size = options.query_weight.numel();
  const auto weight_offset = static_cast<float>(options.norm.weight_offset);
  Tensor y = at::empty_like(qkv);
  cpu::for_rows(qkv, [&](auto target, Range rows) {
    const auto* inputs = target.data(qkv);
    auto* outputs = target.data(y);
    for_each_normed_head(outputs, inputs, rows, options,
                         [&](int64_t first, const auto* gain, bool /*is_key*/) {
                           const auto* in = inputs + first;
                           auto* out = outputs + first;
                           const RowStatistics statistics = statistics_of(in, size, options.norm);
#pragma omp simd
                           for (int64_t i = 0; i < size; ++i) {
                             out[i] = statistics.normalised(in[i]) * (gain[i] + weight_offset);
                           }
                         });
  });
  return y;
}

Tensor CpuKernels::norm_heads_backward(const Tensor& dy, const Tensor& qkv, const Tensor& weight_gradients,
                                       const HeadNormOptions& options) const {
  const int64_t size = options.query_weight.numel();
  const auto weight_offset = static_cast<float>(options.norm.weight_offset);
  const int threads = cpu::threads_for(cpu::row_count(qkv), qkv.size(-1));
  const Tensor by_thread = at::zeros({threads, 2 * size}, at::kFloat);
  Tensor dx = at::empty_like(qkv);
  cpu::run(qkv, threads, [&](auto target, Share share) {
    const auto* inputs = target.data(qkv);
    const auto* incoming = target.data(dy);
    auto* outgoing = target.data(dx);
    float* sums = by_thread.data_ptr<float>() + 2 * size * share.index;
    const Range rows = split(cpu::row_count(qkv), share);
    for_each_normed_head(
        outgoing, incoming, rows, options, [&](int64_t first, const auto* gain, bool is_key) {
          const auto* in = inputs + first;
          const auto* above = incoming + first;
          auto* out = outgoing + first;
          float* dgain = sums + (is_key ? size : 0);
          const RowStatistics statistics = statistics_of(in, size, options.norm);
          const auto scaled = [=](int64_t i) -> float { return above[i] * (gain[i] + weight_offset); };
          const float along =
              cpu::sum_over(size, [=](int64_t i) { return scaled(i) * statistics.normalised(in[i]); }) /
              static_cast<float>(size);
#pragma omp simd
          for (int64_t i = 0; i < size; ++i) {
            const float value = in[i];
            dgain[i] += above[i] * statistics.normalised(value);
            out[i] = statistics.input_gradient(value, scaled(i), 0, along);
          }
        });
  });
  add_column_sums(weight_gradients.view(-1), by_thread);
  return dx;
}

}  // namespace braid::kernels
