// For a `PlainBlock` whose own operations work on each tensor rank's part of a value.
#pragma once

#include "parallel/nn/block.h"

namespace braid {

/// `x`, which is of any real type and the same on every rank. Each rank goes on to use it in its own way, so
/// backward sums its gradient over the tensor group.
at::Tensor all_reduce_gradient(const at::Tensor& x, const Context& context);

}  // namespace braid
