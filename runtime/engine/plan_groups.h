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

  bool is_idle() const { return !pipeline; }
  parallel::Communicator& along(parallel::Axis axis) const { return *axes.at(axis); }

  /// Null if the plan has no such group. It has those of the context and expert axes only if it uses them.
  parallel::Communicator* find(parallel::Axis axis) const {
    return axes.contains(axis) ? &along(axis) : nullptr;
  }

  /// NCCL allocates for each algorithm and each peer at its first use, which would be at the peak of a
  /// backward pass. This makes each kind of transfer that the plan has, at sizes up to its largest.
  /// Collective over `world`, and throws `RankOutOfMemory` if a rank has no room for that.
  void warm_up(const parallel::Layout& layout, const kernels::Device& device,
               parallel::Communicator& world) const;

  parallel::MeshCoordinate place;
  std::map<parallel::Axis, std::unique_ptr<parallel::Communicator>> axes;
  std::unique_ptr<parallel::Communicator> pipeline;             ///< As `Mesh::pipeline_group` orders it.
  std::map<int, std::shared_ptr<parallel::Communicator>> tied;  ///< By bucket, as `tied_group` orders it.
};

}  // namespace braid::runtime
