// Sequence parallelism's collectives. A full value is [samples, positions, features]. Each tensor rank's part
// of it is equally long, and any rows past the sequence's end are padding, whose gradient is always zero.
#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/nn/block.h"

namespace braid {

/// The shape of a part.
inline Shape part_of(Shape full, Share tensor) {
  full[1] = ceil_div(full[1], tensor.parts);
  return full;
}

/// A copy of this rank's part of a value that every rank has in full.
at::Tensor own_positions(const at::Tensor& full, Share tensor);

/// A collective over the tensor group that has been started. Calling it waits, and returns the result.
using PendingTensor = std::function<at::Tensor()>;

/// All-gathers the ranks' parts of a sequence of `context.divided_positions` positions.
PendingTensor gather_positions(const at::Tensor& part, const Context& context);
/// Returns this rank's part of the sum of the ranks' full values. It may overwrite `full`.
PendingTensor reduce_scatter_positions(const at::Tensor& full, const Context& context);
/// Sums the tensor ranks' `full` values, which it may overwrite. Under sequence parallelism it returns only
/// this rank's part.
PendingTensor sum_tensor_ranks(const at::Tensor& full, const Context& context);

}  // namespace braid
