// Where a running job's plan is chosen: which plan it starts on, which ones compete, and what it falls back
// to. `Planner` ranks the plans, plan_trials.h compares them, and runtime/autotune/plan_controller.h says
// when.
#pragma once

#include "planner/decision.h"
#include "planner/planner.h"
#include "planner/step_time_model.h"

namespace braid::planner {

/// A plan that a run may move to.
struct Contender {
  Candidate candidate;
  double handicap = 1;  ///< A factor on its time, as its saves would pause training.

  const parallel::Plan& plan() const { return candidate.plan; }
};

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
  /// The first plan of a job that resumes on nodes like those on which it learnt `model`. Throws if none
  /// fits.
  ProposedPlan choose_as_learnt(const Planner& planner, const StepTimeModel& model) const;
  /// The `current` plan, the best of each family, and variants of the very best. None has
  /// run out of memory, or idles more ranks.
  std::vector<Contender> contenders(const Planner& planner, const parallel::Plan& current) const;
  /// What to try after `rank` ran out of memory: the last plan that worked, or else one that uses less. If
  /// the choice `keeps_constraints`, it is the other way round. Throws if there is neither.
  ProposedPlan choose_fallback(const Planner& planner, const Decision& failed, int rank,
                               const std::optional<parallel::Plan>& state_plan, bool keeps_constraints) const;

  /// Sets a decision's snapshot. No plan is ruled out for lack of room for one: its saves then pause
  /// training.
  void add_snapshot(Decision& decision, const Planner& planner) const;
  /// Whether a new plan is near the memory limit, or a prediction has already proved too low.
  bool needs_dry_run(const Candidate& candidate) const;

  /// The plan has completed a step.
  void record_run(const parallel::Plan& plan);
  void record_out_of_memory(const parallel::Plan& plan) { failures_.push_back(plan); }
  bool has_run(const parallel::Plan& plan) const { return std::ranges::count(history_, plan) > 0; }

 private:
  std::vector<Contender> with_handicaps(const Planner& planner, std::vector<Candidate> candidates) const;
  std::optional<parallel::Plan> last_that_worked() const;

  bool wants_snapshot_;
  std::optional<int64_t> spare_host_bytes_;
  std::vector<parallel::Plan> history_;   // The plans that have run, the latest last.
  std::vector<parallel::Plan> failures_;  // Each time that one has run out of memory.
};

/// The first plan of a job that will be profiled. Profiling and the switch need memory, so in order of
/// preference it is: the fastest that leaves a quarter of the device's memory free; the fastest that leaves a
/// quarter of the memory for tensors free; the one that uses the least memory. Throws if none fits.
Candidate safe_start(const Planner& planner);

/// Whether the state can be resharded from one plan to another within the memory limit.
bool is_reachable(const Planner& planner, const parallel::Plan& from, const parallel::Plan& to);

/// Roughly how long that takes.
double switch_seconds(const Planner& planner, const parallel::Plan& from, const parallel::Plan& to);

/// The most that any rank of a plan copies for a background save: the part of the state that it owns.
int64_t largest_snapshot(const Workload& workload, const parallel::Plan& plan);

/// A candidate with each rank's snapshot in the memory that it computes in, as on CPUs. It may no longer fit.
Candidate with_snapshot(const Planner& planner, Candidate candidate);

}  // namespace braid::planner
