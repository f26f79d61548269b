#include "parallel/nn/sequence_parallel.h"

#include "parallel/nn/layer_support.h"

namespace braid {
namespace {

using at::Tensor;

// Some positions of each sample, with zeros for those past the end.
Tensor padded_copy(const Tensor& full, Range positions) {
  const Tensor present = full.slice(1, positions.begin, positions.end);
  if (present.size(1) == positions.size()) {
    return present.clone(at::MemoryFormat::Contiguous);
  }
  Tensor padded = full.new_zeros({full.size(0), positions.size(), full.size(2)});
  padded.slice(1, 0, present.size(1)).copy_(present);
  return padded;
}

}  // namespace

Tensor own_positions(const Tensor& full, Share tensor) {
  const int64_t length = ceil_div(full.size(1), tensor.parts);
  return padded_copy(full, {tensor.index * length, (tensor.index + 1) * length});
}

// Collectives need each rank's part to be contiguous. With one sample, the full value already has that
// layout.
PendingTensor gather_positions(const Tensor& part, const Context& context) {
  const Tensor by_rank = part.new_empty(batched(context.tensor.parts, part.sizes().vec()));
  by_rank[context.tensor.index].copy_(part);
  return [by_rank, positions = context.divided_positions,
          transfer = context.tensor_group->all_gather(by_rank.view(-1))] {
    transfer.wait();
    return by_rank.transpose(0, 1).flatten(1, 2).slice(1, 0, positions).contiguous();
  };
}

PendingTensor reduce_scatter_positions(const Tensor& full, const Context& context) {
  const int64_t parts = context.tensor.parts;
  const int64_t length = round_up(full.size(1), parts);
  const Tensor padded = length == full.size(1) ? full : padded_copy(full, {0, length});
  const Tensor by_rank = padded.view({full.size(0), parts, -1, full.size(2)}).transpose(0, 1).contiguous();
  return [local = by_rank[context.tensor.index],
          transfer = context.tensor_group->reduce_scatter(by_rank.view(-1))] {
    transfer.wait();
    return local.clone();
  };
}

PendingTensor sum_tensor_ranks(const Tensor& full, const Context& context) {
  if (context.divided_positions > 0) {
    return reduce_scatter_positions(full, context);
  }
  return [full, transfer = sum_over_tensor_group(full, context)] {
    transfer.wait();
    return full;
  };
}

}  // namespace braid
