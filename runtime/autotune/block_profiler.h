// Measures what the running plan cannot reveal: blocks at other plans' shapes, and each rank's own speed. All
// calls are collective, and all ranks end with the same profile, or throw `RankOutOfMemory`.
//
// Ranks work at the same moment, so that they compete for caches and memory as they do in a step. But where
// they outnumber the cores they take turns, as the simulator shares out cores by itself.
#pragma once

#include "parallel/nn/model.h"
#include "planner/planner.h"

namespace braid::runtime {

struct ProfilingBudget {
  int64_t bytes = 0;
  double seconds = 0;
  std::vector<int> ranks;  ///< Those that have so much memory to spare, and so may run blocks. In order.
};

/// Times one block of each kind at the shapes that the planner may choose, but for any that the profile has
/// or that are too large. Each is timed once, and then again for as long as the budget lasts.
void measure_blocks(planner::Profile& profile, const Model& model, const planner::Planner& planner,
                    const ProfilingBudget& budget, parallel::Communicator& world);

/// By rank: how many times slower it now is than its device should be, against the best of them. It is
/// exactly 1 for those within noise of that. Each runs a block for about `budget.seconds`, and again if
/// any is slow.
std::vector<double> measure_slowdowns(const planner::Profile& profile, const Model& model,
                                      const planner::Planner& planner, const ProfilingBudget& budget,
                                      parallel::Communicator& world);

}  // namespace braid::runtime
