#include "planner/search/candidate.h"

#include <algorithm>

#include "planner/cost/zone_traffic.h"

namespace braid::planner {

Candidate price(const Workload& workload, const Profile& profile, const PlanTopology& topology,
                const parallel::Layout& layout, const std::vector<MemoryUse>& slots) {
  const TimeUse time = step_time(workload, profile, topology, layout);
  const ZoneTraffic traffic = zone_traffic(workload, topology, layout);
  return {.plan = layout.plan(),
          .time = time,
          .memory = std::ranges::max(slots, {}, &MemoryUse::total),
          .fullest = std::ranges::max(slots, {}, &MemoryUse::fullness),
          .nodes = topology.nodes,
          .price_per_hour = topology.price_per_hour +
                            (traffic.cost > 0 ? traffic.cost * seconds_per_hour / time.total() : 0),
          .traffic = traffic};
}

Candidate price(const Workload& workload, const Profile& profile, const parallel::Plan& plan) {
  const PlanTopology topology(profile, plan);
  const parallel::Layout layout(workload.spec(), plan);
  return price(workload, profile, topology, layout, step_memory(workload, profile, topology, layout));
}

double Goal::overrun(double step_seconds, double price_per_hour) const {
  return std::max(budget ? cost_of(step_seconds, price_per_hour) / *budget : 0,
                  deadline_seconds ? seconds_of(step_seconds) / *deadline_seconds : 0);
}

double Goal::score(double step_seconds, double price_per_hour) const {
  constexpr double beyond_any_score = 1e100;
  const double over = overrun(step_seconds, price_per_hour);
  if (over > 1) {
    return beyond_any_score * over;
  }
  constexpr double next_to_nothing = 1e-9;  // Among plans that are free, the fastest wins.
  return least_cost ? step_seconds * std::max(price_per_hour, next_to_nothing) : step_seconds;
}

}  // namespace braid::planner
