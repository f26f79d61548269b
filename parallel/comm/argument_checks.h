// The checks that every `Communicator` makes of its arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include "support/error.h"

namespace braid::parallel {

inline void require_contiguous_buffer(const at::Tensor& data) {
  if (!data.is_contiguous()) {
    throw failure("a tensor to be transferred is not contiguous");
  }
}

inline void require_equal_parts(const at::Tensor& data, int ranks) {
  if (data.numel() % ranks != 0) {
    throw failure("{} elements do not divide among {} ranks", data.numel(), ranks);
  }
}

inline void require_other_rank(int peer, int rank) {
  if (peer == rank) {
    throw failure("rank {} named itself as its peer", rank);
  }
}

}  // namespace braid::parallel
