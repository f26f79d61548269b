// The memory of a save in the background. No plan is ruled out for want of it: its saves then pause training.
#pragma once

#include "planner/planner.h"

namespace braid {

/// The most that any rank of a plan copies: the part of the state that it owns.
int64_t largest_snapshot(const Workload& workload, const Plan& plan);

/// A candidate with each rank's snapshot in the memory that it computes in, as on CPUs. It may no longer fit.
Candidate with_snapshot(const Planner& planner, Candidate candidate);

/// Of candidates that are sorted by time, puts first the fastest that also fits with its snapshot, if that is
/// within 5% of the fastest of all.
void prefer_plan_with_snapshot(const Planner& planner, std::vector<Candidate>& candidates);

}  // namespace braid
