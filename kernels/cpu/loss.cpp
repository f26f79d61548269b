// The tuned cross-entropy. Neither probabilities nor a wide copy of the logits are ever stored.
#include <ATen/ops/empty.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/reductions.h"

namespace braid::kernels {

using at::Tensor;

void CpuKernels::cap_logits(const Tensor& logits, double cap) const {
  const SoftCap soft_cap(cap);
  cpu::for_elements(logits, [&](auto target, Range range) {
    auto* values = target.data(logits);
#pragma omp simd
    for (int64_t i = range.begin; i < range.end; ++i) {
      values[i] = soft_cap.applied_to(values[i]);
    }
  });
}

Tensor CpuKernels::loss_terms(const Tensor& logits, const Tensor& targets) const {
  const Range classes{0, logits.size(1)};
  Tensor terms = at::empty({2, logits.size(0)}, at::kFloat);
  auto* log_sums = terms.data_ptr<float>();
  float* picked = log_sums + logits.size(0);
  const auto* wanted = targets.const_data_ptr<int64_t>();
  cpu::for_rows(logits, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* in = target.data(logits) + row * classes.end;
      const float largest = cpu::max_over(classes.end, [=](int64_t i) -> float { return in[i]; });
      // A trained model gives most tokens so little that one long fp32 sum would drop them, always the same
      // way.
      constexpr int64_t run = 1024;
      double sum = 0;
      for (int64_t start = 0; start < classes.end; start += run) {
        sum += cpu::sum_over(std::min(run, classes.end - start),
                             [=](int64_t i) { return fast_exp(in[start + i] - largest); });
      }
      log_sums[row] = static_cast<float>(largest + std::log(sum));
      picked[row] = classes.contains(wanted[row]) ? static_cast<float>(in[wanted[row]]) : 0;
    }
  });
  return terms;
}

void CpuKernels::loss_backward(const Tensor& logits, const Tensor& targets, const Tensor& log_sums,
                               const Tensor& scale, double cap) const {
  const auto classes = static_cast<int32_t>(logits.size(1));
  const auto factor = scale.item<float>();
  const SoftCap soft_cap(cap);
  cpu::for_rows(logits, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      auto* values = target.data(logits) + row * classes;
      const float log_sum = log_sums.const_data_ptr<float>()[row];
      const auto wanted = static_cast<int32_t>(targets.const_data_ptr<int64_t>()[row]);
#pragma omp simd
      for (int32_t i = 0; i < classes; ++i) {
        const float logit = values[i];
        values[i] = logit_gradient(logit, log_sum, i == wanted) * factor * soft_cap.slope_at(logit);
      }
    }
  });
}

}  // namespace braid::kernels
