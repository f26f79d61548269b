#pragma once

#include "parallel/plan/layout.h"
#include "planner/cost/topology.h"

namespace braid::planner {

/// What one step sends between zones, in both directions together.
ZoneTraffic zone_traffic(const Workload& workload, const PlanTopology& topology,
                         const parallel::Layout& layout);

}  // namespace braid::planner
