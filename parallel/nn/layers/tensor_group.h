// Sums over the tensor group, for a `PlainBlock` whose own operations work on each rank's part of a value.
// Both take any real type, and every rank of the group must call them.
#pragma once

#include "parallel/nn/block.h"

namespace braid {

/// The sum of the ranks' `x`. Each rank goes on to use it in its own way, so its gradient is summed too.
at::Tensor all_reduce(const at::Tensor& x, const Context& context);

/// `x`, which is the same on every rank. Each goes on to use it in its own way, so its gradient is summed.
at::Tensor all_reduce_gradient(const at::Tensor& x, const Context& context);

}  // namespace braid
