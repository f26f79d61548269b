// A plan with its predicted cost, and the objective that ranks plans.
#pragma once

#include <optional>
#include <tuple>

#include "planner/cost/simulator.h"

namespace braid::planner {

inline constexpr double seconds_per_hour = 3600;

/// A plan, with what the planner expects of it.
struct Candidate {
  parallel::Plan plan;
  TimeUse time;
  MemoryUse memory;   ///< Of the rank that takes most.
  MemoryUse fullest;  ///< Of the rank that is nearest its limit, which on mixed devices may be another.
  int nodes = 1;
  double price_per_hour = 0;  ///< Of its nodes, and of its traffic between zones.
  ZoneTraffic traffic;        ///< In one step.

  double seconds() const { return time.total(); }
  bool fits() const { return fullest.fits(); }
};

/// A search keeps the best plan of each: its degrees and its ZeRO stage.
inline auto family_of(const parallel::Plan& plan) {
  return std::tuple(plan.stage_tensor, plan.pipeline, plan.tensor, plan.data, plan.zero, plan.context,
                    plan.expert);
}

/// `slots` is the plan's memory, from `step_memory`.
Candidate price(const Workload& workload, const Profile& profile, const PlanTopology& topology,
                const parallel::Layout& layout, const std::vector<MemoryUse>& slots);
Candidate price(const Workload& workload, const Profile& profile, const parallel::Plan& plan);

/// What makes one plan better than another. The budget and the deadline are for all the `steps`.
struct Goal {
  bool least_cost = false;  ///< Otherwise, least time.
  std::optional<double> budget;
  std::optional<double> deadline_seconds;
  int64_t steps = 1;

  double seconds_of(double step_seconds) const { return step_seconds * static_cast<double>(steps); }
  double cost_of(double step_seconds, double price_per_hour) const {
    return seconds_of(step_seconds) / seconds_per_hour * price_per_hour;
  }

  /// How many times over the budget or the deadline a plan goes. At most 1 if it keeps both.
  double overrun(double step_seconds, double price_per_hour) const;
  /// Lower is better. Any plan that overruns is worse than all that do not.
  double score(double step_seconds, double price_per_hour) const;
  double score(const Candidate& candidate) const {
    return score(candidate.seconds(), candidate.price_per_hour);
  }
};

}  // namespace braid::planner
