// Sequences of unequal lengths that lie end to end in one row, as attention takes them.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "support/range.h"

namespace braid::kernels {

struct Sequences {
  std::vector<int64_t> starts{0};  ///< The cumulative lengths: where each starts, and where the last ends.
  at::Tensor device_starts;        ///< The same as 32-bit integers, on the device.
  int64_t longest = 0;

  int64_t count() const { return std::ssize(starts) - 1; }
  int64_t tokens() const { return starts.back(); }
  Range operator[](int64_t index) const { return {starts[index], starts[index + 1]}; }

  void append(int64_t length) {
    starts.push_back(tokens() + length);
    longest = std::max(longest, length);
  }
};

}  // namespace braid::kernels
