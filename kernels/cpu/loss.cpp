// The tuned cross-entropy. Neither probabilities nor a wide copy of the logits are ever stored.
#include <ATen/ops/empty.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {

using at::Tensor;

namespace {

template <class Target, class T>
float log_sum_of(Target target, const T* logits, int64_t classes) {
  const float largest = cpu::max_over(target, classes, [=](auto at) { return load(logits, at); });
  // A trained model gives most tokens so little that one long fp32 sum would drop them, always the same way.
  constexpr int64_t run = 1024;
  double sum = 0;
  for (int64_t start = 0; start < classes; start += run) {
    sum += cpu::sum_over(target, std::min(run, classes - start),
                         [=](auto at) { return fast_exp(load(logits + start, at) - largest); });
  }
  return static_cast<float>(largest + std::log(sum));
}

template <class T>
float logit_of(int64_t wanted, const T* logits, int64_t classes) {
  return Range{0, classes}.contains(wanted) ? static_cast<float>(logits[wanted]) : 0;
}

struct LossGradient {
  int64_t classes;
  float scale;
  SoftCap cap;

  template <class Target, class T>
  void replace(Target target, T* logits, int64_t wanted, float log_sum) const {
    const float picked = logit_of(wanted, logits, classes);
    cpu::for_each(target, classes, [=, *this](auto at) {
      const auto logit = load(logits, at);
      store(logits, at, fast_exp(logit - log_sum) * scale * cap.slope_at(logit));
    });
    if (Range{0, classes}.contains(wanted)) {
      logits[wanted] = logit_gradient(picked, log_sum, true) * scale * cap.slope_at(picked);
    }
  }
};

}  // namespace

void CpuKernels::cap_logits(const Tensor& logits, double cap) const {
  const SoftCap soft_cap(cap);
  cpu::for_elements(logits, [&](auto target, Range range) {
    auto* values = target.data(logits) + range.begin;
    cpu::for_each(target, range.size(),
                  [=](auto at) { store(values, at, soft_cap.applied_to(load(values, at))); });
  });
}

Tensor CpuKernels::loss_terms(const Tensor& logits, const Tensor& targets) const {
  const int64_t classes = logits.size(1);
  Tensor terms = at::empty({2, logits.size(0)}, at::kFloat);
  auto* log_sums = terms.data_ptr<float>();
  float* picked = log_sums + logits.size(0);
  const auto* wanted = targets.const_data_ptr<int64_t>();
  cpu::for_rows(logits, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* values = target.data(logits) + row * classes;
      log_sums[row] = log_sum_of(target, values, classes);
      picked[row] = logit_of(wanted[row], values, classes);
    }
  });
  return terms;
}

void CpuKernels::loss_backward(const Tensor& logits, const Tensor& targets, const Tensor& log_sums,
                               const Tensor& scale, double cap) const {
  const LossGradient gradient{logits.size(1), scale.item<float>(), SoftCap(cap)};
  const auto* wanted = targets.const_data_ptr<int64_t>();
  const auto* log_sum = log_sums.const_data_ptr<float>();
  cpu::for_rows(logits, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      gradient.replace(target, target.data(logits) + row * gradient.classes, wanted[row], log_sum[row]);
    }
  });
}

// Each row comes from memory once.
Tensor CpuKernels::loss_and_gradient(const Tensor& logits, const Tensor& targets, const Tensor& scale,
                                     double cap) const {
  const int64_t classes = logits.size(1);
  const LossGradient gradient{classes, scale.item<float>(), SoftCap(cap)};
  Tensor losses = at::empty({logits.size(0)}, at::kFloat);
  auto* loss = losses.data_ptr<float>();
  const auto* wanted = targets.const_data_ptr<int64_t>();
  cpu::for_rows(logits, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      auto* values = target.data(logits) + row * classes;
      const bool is_ignored = wanted[row] < 0;
      const float log_sum =
          is_ignored ? static_cast<float>(ignored_log_sum) : log_sum_of(target, values, classes);
      loss[row] = is_ignored ? 0 : log_sum - logit_of(wanted[row], values, classes);
      gradient.replace(target, values, wanted[row], log_sum);
    }
  });
  return losses;
}

}  // namespace braid::kernels
