// Which plan a running job should be on: where it starts, when it moves, and where it retreats to.
#pragma once

#include "planner/planner.h"

namespace braid {

/// Whether a plan takes more than the three quarters of the memory that count as safe.
inline bool is_near_limit(const Candidate& candidate) { return candidate.fullest.fullness() > 0.75; }

/// A plan to start on: the fastest that leaves a quarter of the memory free for profiling and for the switch,
/// or a quarter of the room for tensors, or else the leanest. Throws if none fits.
Candidate safe_start(const Planner& planner);

/// The first of the `candidates` that the state can be moved to within the memory limit.
std::optional<Candidate> first_reachable(const Planner& planner, const Plan& current,
                                         const std::vector<Candidate>& candidates);

/// Whether moving to `better` gains more than the `least_gain`, as a fraction of a step, and saves more over
/// the remaining steps than the move costs.
bool is_switch_worthwhile(const Planner& planner, const Candidate& current, const Candidate& better,
                          int64_t steps, double least_gain);

/// What to try after `failed` has run out of memory: the plans whose tensors take a tenth less, fastest
/// first, or else the leanest of all, if that is any leaner.
std::vector<Candidate> plans_with_less_memory(const Planner& planner, const Candidate& failed);

/// Scales the times of devices and links so that `plan`, with ranks slowed by their `slowdowns`, is predicted
/// to take the `seconds` that it really took. Each is blamed as far as the step's time depends on it.
void match_measured_step(Profile& profile, const std::vector<double>& slowdowns, const Workload& workload,
                         const Plan& plan, double seconds);

/// The most that any rank of a plan copies: the part of the state that it owns.
int64_t largest_snapshot(const Workload& workload, const Plan& plan);

/// A candidate with each rank's snapshot in the memory that it computes in, as on CPUs. It may no longer fit.
Candidate with_snapshot(const Planner& planner, Candidate candidate);

/// Of candidates that are sorted by time, puts first the fastest that also fits with its snapshot, if that is
/// within 5% of the fastest of all.
void prefer_plan_with_snapshot(const Planner& planner, std::vector<Candidate>& candidates);

}  // namespace braid
