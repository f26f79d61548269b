// The tuned optimizer step: clipping, decay, moments, update and cast in one pass over memory.
#include <numeric>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {
namespace {

template <int Moments>
void update_with(const UpdateTarget& tensors, const UpdateRule<float>& shared_rule) {
  // Without a narrower copy to fill, the master takes its place and is written twice.
  const at::Tensor& copy = tensors.working.defined() ? tensors.working : tensors.master;
  cpu::for_elements(copy, [&](auto target, Range range) {
    const UpdateRule<float> rule = shared_rule;
    auto* master = tensors.master.data_ptr<float>();
    const auto* gradient = tensors.gradient.const_data_ptr<float>();
    float* first = Moments >= 1 ? tensors.moments[0].data_ptr<float>() : master;
    float* second = Moments == 2 ? tensors.moments[1].data_ptr<float>() : master;
    auto* working = target.data(copy);
#pragma omp simd
    for (int64_t i = range.begin; i < range.end; ++i) {
      const float weight = updated_weight<Moments>(rule, master[i], gradient[i], first + i, second + i);
      master[i] = weight;
      working[i] = weight;
    }
  });
}

}  // namespace

void CpuKernels::add_squares(const at::Tensor& sum, const at::Tensor& x) const {
  constexpr int64_t run_length = 1024;  // Short enough for an fp32 sum to lose nothing that matters.
  const int64_t count = x.numel();
  std::vector<double> by_thread(cpu::threads_for(count, 1));
  cpu::run(x, static_cast<int>(by_thread.size()), [&](auto target, Share share) {
    const Range range = split(count, share, run_length);
    const auto* values = target.data(x);
    double total = 0;
    for (int64_t start = range.begin; start < range.end; start += run_length) {
      const auto* in = values + start;
      total += cpu::sum_over(target, std::min(run_length, range.end - start),
                             [=](auto at) { return load(in, at) * load(in, at); });
    }
    by_thread[share.index] = total;
  });
  *sum.data_ptr<double>() += std::accumulate(by_thread.begin(), by_thread.end(), 0.0);
}

void CpuKernels::update(const UpdateTarget& target, const UpdateRule<double>& rule) const {
  const UpdateRule<float> narrow = narrowed(rule);
  if (target.moments.empty()) {
    update_with<0>(target, narrow);
  } else if (target.moments.size() == 1) {
    update_with<1>(target, narrow);
  } else {
    update_with<2>(target, narrow);
  }
}

}  // namespace braid::kernels
