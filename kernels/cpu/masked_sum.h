// Dropout and the residual sum after it, a row at a time.
#pragma once

#include "kernels/cpu/dispatch.h"
#include "kernels/dropout.h"

namespace braid::kernels::cpu {

/// The tensors are [samples, sequence, features]. `residual` may be undefined.
template <class Target>
class MaskedSum {
 public:
  MaskedSum(Target target, const at::Tensor& y, const at::Tensor& x, const DropoutMask& mask,
            const at::Tensor& residual)
      : y_(target.data(y)),
        x_(target.data(x)),
        residual_(target.data(residual)),
        mask_(mask),
        sequence_(x.size(1)),
        width_(x.size(2)) {}

  void write(int64_t row) const {
    T* out = y_ + row * width_;
    const T* in = x_ + row * width_;
    const T* base = residual_ != nullptr ? residual_ + row * width_ : nullptr;
    if (mask_.rate == 0 && base != nullptr) {
      return for_each(Target(), width_, [=](auto at) { store(out, at, load(base, at) + load(in, at)); });
    }
    const auto kept = mask_.row<float>(row / sequence_, 0, row % sequence_);
    std::array<float, 256> run;
    float* factors = run.data();
    for (int64_t first = 0; first < width_; first += std::ssize(run)) {
      const int64_t count = std::min(std::ssize(run), width_ - first);
#pragma omp simd
      for (int i = 0; i < static_cast<int>(count); ++i) {
        factors[i] = kept[first + i];
      }
      const auto masked = [=](auto at) { return load(in + first, at) * load(factors, at); };
      if (base != nullptr) {
        for_each(Target(), count,
                 [=](auto at) { store(out + first, at, load(base + first, at) + masked(at)); });
      } else {
        for_each(Target(), count, [=](auto at) { store(out + first, at, masked(at)); });
      }
    }
  }

 private:
  using T = typename Target::Element;

  T* y_;
  const T* x_;
  const T* residual_;
  DropoutMask mask_;
  int64_t sequence_;
  int64_t width_;
};

}  // namespace braid::kernels::cpu
