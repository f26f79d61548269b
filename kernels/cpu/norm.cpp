// The tuned LayerNorm and RMSNorm, and the column sums that bias gradients are.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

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
        out[i] = statistics.normalised(in[i]) * gain[i] + offset[i];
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
      const auto scaled = [=](int64_t i) -> float { return above[i] * gain[i]; };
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

}  // namespace braid::kernels
