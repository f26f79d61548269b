// A rank's master weights and optimizer state, and their initialisation.
#pragma once

#include <ATen/core/Tensor.h>

#include "parallel/comm/communicator.h"
#include "parallel/plan/layout.h"
#include "parallel/progress.h"

namespace braid::parallel {

/// One number for each parameter element that a rank holds: a flat tensor for each bucket, laid out as
/// `BucketLayout::held_pieces` says. It is undefined for the buckets of other stages, and so are the moments
/// and gradients of frozen buckets.
using Shards = std::vector<at::Tensor>;

/// All that survives a change of plan, and all that a checkpoint holds or refers to.
struct TrainState {
  Progress progress;
  /// The master weights, then each of the optimizer's moments. Frozen weights are in the working precision.
  std::vector<Shards> slots;

  Shards& weights() { return slots.front(); }
};

/// The part `area` of a piece that lies in the flat tensor `buffer`, as a matrix view.
at::Tensor view_of(const at::Tensor& buffer, const Piece& piece, const Rectangle& area);

inline bool has_slot(const ModelSpec& spec, int bucket, size_t slot) {
  return slot == 0 || !spec.buckets[bucket].is_frozen;
}

/// Moments that a plan offloads are on the host, and not on the rank's `device`.
inline at::Device device_of_slot(size_t slot, const Plan& plan, at::Device device) {
  return slot > 0 && plan.offload ? at::kCPU : device;
}

/// One bucket's shard, of which only the padding is zeroed.
at::Tensor unwritten_shard(const BucketLayout& bucket, Precision precision, at::Device device);

/// A state of zeros for `rank`.
TrainState blank_state(const Layout& layout, int rank, int moments, at::Device device = at::kCPU);

/// A state whose every piece the caller will overwrite. Only the padding is zeroed, which spares a pass over
/// the memory.
TrainState unwritten_state(const Layout& layout, int rank, int moments, at::Device device = at::kCPU);

/// Gives `rank`'s pieces their initial values. Each depends only on the seed, its parameter's name and its
/// global index.
void initialize_weights(Shards& weights, const Layout& layout, int rank, uint64_t seed);

/// The state before the first step.
TrainState initial_state(const Layout& layout, int rank, int moments, uint64_t seed,
                         at::Device device = at::kCPU);

}  // namespace braid::parallel
