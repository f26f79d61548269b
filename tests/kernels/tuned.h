// What the tests of the tuned kernels share. The device is the one under test.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randn.h>
#include <c10/core/AutogradState.h>

#include <tuple>

#include "device.h"
#include "kernels/reference.h"

namespace braid {

inline const kernels::Device& tested_device() {
  static const std::unique_ptr<kernels::Device> gpu = testing_gpu() ? kernels::open_gpu(0) : nullptr;
  return gpu ? *gpu : kernels::cpu_device();
}

inline at::Tensor placed(const at::Tensor& x) { return x.to(tested_device().id()); }

class TunedKernels : public testing::TestWithParam<std::tuple<Precision, int>> {
 protected:
  void SetUp() override {
    if (!tested_device().supports(precision())) {
      GTEST_SKIP() << "the device lacks this precision";
    }
    at::set_num_threads(std::get<1>(GetParam()));
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);  // As in training.
  }
  void TearDown() override { at::set_num_threads(1); }

  static Precision precision() { return std::get<0>(GetParam()); }
  static const kernels::Kernels& tuned() { return tested_device().kernels(precision()); }
  static at::Tensor random(at::IntArrayRef shape) {
    return placed(at::randn(shape).to(kernels::scalar_type(precision())));
  }

  /// With rows as far apart as the kernels keep them, and NaN in any padding.
  static at::Tensor empty_logits(int64_t rows, int64_t classes) {
    const auto type = at::device(tested_device().id()).dtype(kernels::scalar_type(precision()));
    return at::full({rows, tuned().logits_stride(classes)}, NAN, type).narrow(1, 0, classes);
  }

  /// Tensor cores cut their sums off instead of rounding them.
  static double gradient_roundings() {
    return tested_device().is_gpu() && precision() != Precision::fp32 ? 10 : 1;
  }

  // A result is as good as its own type allows: one rounding in a narrow type, and a few in fp32.
  static double tolerance(at::ScalarType type) {
    return type == at::kBFloat16 ? 4e-3 : type == at::kHalf ? 5e-4 : 3e-6;
  }

  static void expect_close(const at::Tensor& actual, const at::Tensor& expected, double roundings = 1) {
    EXPECT_LE(error_of(actual, expected), roundings * tolerance(actual.scalar_type()));
  }
};

}  // namespace braid
