// Measures links and collectives. All the groups of a kind transfer at the same moment, as they do in a step.
// All calls are collective, and all ranks end with the same profile, or throw `RankOutOfMemory`.
#pragma once

#include "runtime/autotune/block_profiler.h"

namespace braid::runtime {

/// Times each node's link between its own ranks, and its link to other nodes.
void measure_links(planner::Profile& profile, const kernels::Device& device, int64_t spare_bytes,
                   parallel::Communicator& world);

/// Times each collective that the plans use, over the groups that they would use, in the plans' order and for
/// as long as the budget lasts.
void measure_collectives(planner::Profile& profile, const std::vector<parallel::Plan>& plans,
                         const kernels::Device& device, const ProfilingBudget& budget,
                         parallel::Communicator& world);

}  // namespace braid::runtime
