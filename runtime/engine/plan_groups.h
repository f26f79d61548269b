#pragma once

#include <map>

#include "kernels/device.h"
#include "parallel/comm/communicator.h"
#include "parallel/plan/layout.h"

namespace braid::runtime {

/// The groups that one rank transfers in under a plan. An idle rank has none. On GPUs they hold NCCL's
/// buffers, so they last no longer than the plan.
struct PlanGroups {
  /// Collective over `world`, as is destroying them.
  PlanGroups(const parallel::Layout& layout, parallel::Communicator& world);

  bool is_idle() const { return !tensor; }

  /// NCCL allocates for each algorithm and each peer at its first use, which would be at the peak of a
  /// backward pass. This makes each kind of transfer that the plan has, at sizes up to its largest.
  /// Collective.
  void warm_up(const parallel::Layout& layout, const kernels::Device& device) const;

  parallel::MeshCoordinate place;
  std::unique_ptr<parallel::Communicator> tensor;
  std::unique_ptr<parallel::Communicator> shard;
  std::unique_ptr<parallel::Communicator> copy;
  std::unique_ptr<parallel::Communicator> pipeline;             ///< Its ranks are the stages.
  std::map<int, std::shared_ptr<parallel::Communicator>> tied;  ///< By bucket.
};

}  // namespace braid::runtime
