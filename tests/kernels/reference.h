#pragma once

#include <gtest/gtest.h>

#include "kernels/device.h"

namespace braid {

inline const kernels::Kernels plain;

/// A copy in fp64, on the host.
inline at::Tensor exact(const at::Tensor& x) {
  return x.defined() ? x.to(at::kCPU, at::kDouble, false, true) : x;
}

inline double error_of(const at::Tensor& actual, const at::Tensor& expected) {
  EXPECT_EQ(actual.sizes(), expected.sizes());
  return exact(actual).sub(expected).norm().item<double>() / (expected.norm().item<double>() + 1e-30);
}

}  // namespace braid
