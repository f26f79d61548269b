// The time of a step, found by simulating the program that the executor would run. Each stage slot computes
// one thing at a time and has one queue of transfers, so overlap, bubbles and contention come out by
// themselves.
#pragma once

#include <array>

#include "planner/cost/memory.h"
#include "planner/cost/timeline.h"

namespace braid::planner {

/// Where a step's time goes on the rank that computes most.
struct TimeUse {
  enum Part { compute, recompute, tensor, data, pipeline, update, all_to_all };
  static constexpr std::array names = {"compute",  "recompute", "tensor",    "data",
                                       "pipeline", "update",    "all_to_all"};

  /// The parts named after an axis are spent waiting: for its transfers, or for other ranks along it.
  /// `all_to_all` is that of the context and expert axes.
  std::array<double, names.size()> parts{};

  double total() const;
  /// All but the update and the transfers of weights and gradients.
  double share_that_grows_with_tokens() const { return 1 - (parts[data] + parts[update]) / total(); }
};

TimeUse step_time(const Workload& workload, const Profile& profile, const PlanTopology& topology,
                  const parallel::Layout& layout);

std::vector<Timeline> step_timelines(const Workload& workload, const Profile& profile,
                                     const parallel::Plan& plan);

}  // namespace braid::planner
