// Measures links and collectives. All the groups of a kind transfer at the same moment, as they do in a step.
// All calls are collective, and all ranks end with the same profile.
#pragma once

#include "runtime/autotune/block_profiler.h"

namespace braid {

/// Times each node's link between its own ranks, and its link to other nodes.
void measure_links(Profile& profile, const Device& device, int64_t spare_bytes, Communicator& world);

/// Times each collective that the plans use, over the groups that they would use, in the plans' order and for
/// as long as the budget lasts.
void measure_collectives(Profile& profile, const std::vector<Plan>& plans, const Device& device,
                         const ProfilingBudget& budget, Communicator& world);

}  // namespace braid
