// Where a running job's plan is chosen: which plan it starts on, when it switches, and what it falls back to.
// `Planner` ranks the plans, this file picks among them, and runtime/autotune/plan_controller.h says when.
#pragma once

#include "planner/decision.h"
#include "planner/planner.h"

namespace braid::planner {

/// Chooses plans for one run, and remembers which have run and which have failed. Every rank records the same
/// history, but only rank 0 needs to call the `choose` functions, which search.
class PlanPolicy {
 public:
  /// `wants_snapshot` says that checkpoints are saved in the background, from a copy of the state. On GPUs
  /// that copy goes in `spare_host_bytes`, and without them in the memory that the plan uses.
  PlanPolicy(bool wants_snapshot, std::optional<int64_t> spare_host_bytes)
      : wants_snapshot_(wants_snapshot), spare_host_bytes_(spare_host_bytes) {}

  /// The plan of a job that will not be profiled. Throws if none fits.
  ProposedPlan choose_fastest(const Planner& planner, bool is_profile_measured) const;
  /// The plan for a [[switch]], whose constraints the planner has. Throws if the switch does not fit in
  /// memory.
  static ProposedPlan choose_scheduled(const Planner& planner, const parallel::Plan& current,
                                       int64_t after_step);
  /// The fastest plan by a measured profile if switching to it is worthwhile, and otherwise `current`.
  ProposedPlan choose_from_profile(const Planner& planner, const parallel::Plan& current, int64_t steps_left,
                                   double least_gain) const;
  /// The previous plan, as `current` has proved slower at `step_seconds`. It needs `can_roll_back`.
  ProposedPlan choose_rollback(const Planner& planner, const parallel::Plan& current,
                               double step_seconds) const;
  /// What to try after `rank` ran out of memory in a dry run. Throws if no plan uses less.
  ProposedPlan choose_fallback(const Planner& planner, const Decision& failed, int rank,
                               bool state_has_moved) const;

  /// Sets a decision's snapshot. No plan is ruled out for lack of room for one: its saves then pause
  /// training.
  void add_snapshot(Decision& decision, const Planner& planner) const;
  /// Whether a new plan is near the memory limit, or a prediction has already proved too low.
  bool needs_dry_run(const Candidate& candidate) const;

  void record_run(const parallel::Plan& plan);
  /// The plan is too slow or too large, and `choose_from_profile` will not return to it.
  void reject(const parallel::Plan& plan) { rejected_.push_back(plan); }
  void record_out_of_memory() { has_run_out_of_memory_ = true; }
  bool has_run(const parallel::Plan& plan) const { return std::ranges::count(history_, plan) > 0; }
  bool can_roll_back() const { return history_.size() > 1; }

 private:
  std::vector<Candidate> by_preference(const Planner& planner, std::vector<Candidate> candidates) const;

  bool wants_snapshot_;
  std::optional<int64_t> spare_host_bytes_;
  std::vector<parallel::Plan> history_;  // The plans that have run, the latest last.
  std::vector<parallel::Plan> rejected_;
  bool has_run_out_of_memory_ = false;
};

/// The first plan of a job that will be profiled. Profiling and the switch need memory, so in order of
/// preference it is: the fastest that leaves a quarter of the device's memory free; the fastest that leaves a
/// quarter of the memory for tensors free; the one that uses the least memory. Throws if none fits.
Candidate safe_start(const Planner& planner);

/// The first of the `candidates` for which the state can be resharded within the memory limit.
std::optional<Candidate> first_reachable(const Planner& planner, const parallel::Plan& current,
                                         const std::vector<Candidate>& candidates);

/// Whether switching to `better` gains more than `least_gain`, as a fraction of a step, and saves more over
/// the remaining steps than the switch costs.
bool is_switch_worthwhile(const Planner& planner, const Candidate& current, const Candidate& better,
                          int64_t steps, double least_gain);

/// The most that any rank of a plan copies for a background save: the part of the state that it owns.
int64_t largest_snapshot(const Workload& workload, const parallel::Plan& plan);

/// A candidate with each rank's snapshot in the memory that it computes in, as on CPUs. It may no longer fit.
Candidate with_snapshot(const Planner& planner, Candidate candidate);

/// Of candidates that are sorted by time, puts first the fastest that also fits with its snapshot, if that is
/// within 5% of the fastest of all.
void prefer_plan_with_snapshot(const Planner& planner, std::vector<Candidate>& candidates);

}  // namespace braid::planner
