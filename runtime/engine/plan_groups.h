#pragma once

#include <map>

#include "kernels/device.h"
#include "parallel/comm/communicator.h"
#include "parallel/plan/layout.h"

namespace braid {

/// The groups that one rank transfers in under a plan. An idle rank has none. On GPUs they hold NCCL's
/// buffers, so they last no longer than the plan.
struct PlanGroups {
  /// Collective over `world`, as is destroying them.
  PlanGroups(const Layout& layout, Communicator& world);

  bool is_idle() const { return !tensor; }

  /// NCCL allocates for each algorithm and each peer at its first use, which would be at the peak of a
  /// backward pass. This makes each kind of transfer that the plan has, at sizes up to its largest.
  /// Collective.
  void warm_up(const Layout& layout, const Device& device) const;

  MeshCoordinate place;
  std::unique_ptr<Communicator> tensor;
  std::unique_ptr<Communicator> shard;
  std::unique_ptr<Communicator> copy;
  std::unique_ptr<Communicator> pipeline;             ///< Its ranks are the stages.
  std::map<int, std::shared_ptr<Communicator>> tied;  ///< By bucket.
};

}  // namespace braid
