// What a running job has decided about its plan, and why.
#pragma once

#include "planner/search/candidate.h"
#include "planner/search/constraints.h"

namespace braid::planner {

enum class DecisionCause {
  safe_start,
  only_plan,
  fastest_by_cached_profile,
  fastest_by_estimate,
  fastest_as_learnt,
  scheduled_switch,
  predicted_faster,
  gain_too_small,
  already_fastest,
  nothing_changed,
  trial,
  fastest_in_trials,
  rolled_back,
  out_of_memory,
  out_of_memory_in_profiling,
};

/// A rank that has become a straggler, or has recovered.
struct SpeedChange {
  int rank = 0;
  double slowdown = 1;  ///< 1 if it has recovered.
};

struct DecisionReason {
  DecisionCause cause = DecisionCause::only_plan;
  std::vector<SpeedChange> speed_changes;  ///< Those that led to the decision.
  double speedup = 1;                      ///< For `predicted_faster`.
  double step_seconds = 0;                 ///< For `rolled_back`: a step of the slower plan.
  int failed_rank = 0;                     ///< These two are for running out of memory.
  parallel::Plan failed_plan;
  int trials = 0;  ///< So far, or in all.
  int plans_tried = 0;
  bool is_profile_renewed = false;
};

/// The text that the console and the metrics show: "rank 1 has recovered; predicted to be 12% faster".
std::string to_string(const DecisionReason& reason);

/// One of the best plans, as a run now sees it.
struct ShortlistEntry {
  parallel::Plan plan;
  double seconds = 0;
  double deviation = 0;  ///< The standard deviation of its time, as a part of the best plan's.
  int64_t peak_bytes = 0;
  int measured_steps = 0;
};

/// What rank 0 has chosen, before the other ranks know of it.
struct ProposedPlan {
  parallel::Plan plan;
  DecisionReason reason;
  std::vector<ShortlistEntry> shortlist;
};

/// A choice that all ranks share, with the memory that it needs.
struct Decision {
  Candidate choice;
  DecisionCause cause = DecisionCause::only_plan;
  // Only rank 0 has these four.
  std::string reason;  ///< For display only. Code that depends on the reason reads `cause`.
  int trial_number = 0;
  double predicted_seconds = 0;           ///< The choice's, as the run's steps have corrected them.
  std::vector<ShortlistEntry> shortlist;  ///< If the choice came from a profile.

  parallel::PlanConstraints constraints;  ///< Those in force.
  int64_t tensor_bytes = 0;               ///< What this rank's limit leaves for tensors.
  int64_t switch_bytes = 0;    ///< The fullest rank's peak while the state is resharded for the choice.
  int64_t snapshot_bytes = 0;  ///< The largest rank's, if the job would save in the background.
  bool snapshot_fits = false;
};

}  // namespace braid::planner
