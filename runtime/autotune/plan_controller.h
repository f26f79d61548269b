// When a running job chooses a plan. planner/plan_policy.h and plan_trials.h have the rules by which it
// chooses.
#pragma once

#include <map>

#include "planner/plan_trials.h"
#include "planner/step_time_monitor.h"
#include "runtime/autotune/cluster_profiler.h"

namespace braid::runtime {

/// Keeps a job on a good plan. It starts on one that is sure to fit, times the first steps, profiles the
/// alternatives and chooses. A long job profiles once more, as its start may have been disturbed. Plans that
/// may be as fast then take turns on real steps. From then on it moves work off a straggler. A job with
/// [[switch]] tables follows those instead.
///
/// Rank 0 learns, searches and broadcasts the result, so all ranks have the same decisions. The constructor,
/// `observe`, `decide` and `fall_back` are collective.
class PlanController {
 public:
  /// Plans the job's `steps`, counted from 0, and throws now if any constraint on the way cannot be met.
  PlanController(const Model& model, const AutotuneConfig& config, const Resources& resources, Range steps,
                 parallel::Communicator& world);

  const planner::Decision& first_decision() const { return first_; }
  const ClusterProfiler& profiler() const { return profiler_; }
  /// Whether it has profiled, and now learns from every step.
  bool is_learning() const { return is_learning_; }
  /// On rank 0, all that the run has learnt, for `AutotuneConfig::earlier_profile`.
  planner::StoredProfile stored_profile() const;

  /// The engine has started on a decision, after a pause in training.
  void record_start(const planner::Decision& decision, double pause_seconds);

  /// Records a step's time, and that of this rank's update for each element. A step with more or less `work`
  /// than an average one counts as the time that an average one would have taken. On rank 0, it returns the
  /// median step since the last decision, once there have been enough steps to check its prediction.
  std::optional<double> observe(double seconds, double work, std::optional<double> update_seconds);
  /// Records a step's loads of the experts, by layer. The next profile or check of the ranks uses the latest.
  void observe_expert_loads(const std::vector<std::vector<double>>& loads) { expert_loads_ = loads; }
  /// Hides the next step's time, as a save will run beside it.
  void ignore_next_step() { skips_next_step_ = true; }
  /// Whether `observe` needs the update's time, for which the caller must wait for a GPU.
  bool is_profiling() const { return profile_after_.has_value(); }

  bool has_decision() const { return scheduled_.contains(step_) || has_optional_decision(); }
  /// One that the job file has not scheduled. It may be put off, and the steps until then are ignored.
  bool has_optional_decision() const;
  /// Call it with the engine released, as profiling needs its memory.
  planner::Decision decide();

  bool needs_dry_run(const planner::Decision& decision) const {
    return policy_.needs_dry_run(decision.choice);
  }
  /// The next decision after `rank` ran out of memory on the way to `failed`, or in its first step. The
  /// state, if there is one yet, is laid out for `state_plan`. It gives up the snapshot first, and then the
  /// plan. Throws if there is nothing to fall back to.
  planner::Decision fall_back(const planner::Decision& failed, int rank,
                              const std::optional<parallel::Plan>& state_plan);

 private:
  enum class Need { nothing, proposed_plan, check_of_slowdown, check_of_stragglers, new_profile };
  using Chooser = std::function<planner::ProposedPlan(const planner::Planner&)>;

  const AutotuneConfig& config() const { return profiler_.config(); }
  int64_t steps_left() const { return end_ - step_; }
  /// Calls `choose` on rank 0, and returns its choice on all ranks.
  planner::Decision agree(const parallel::PlanConstraints& constraints,
                          const std::optional<parallel::Plan>& current, const Chooser& choose);
  void plan_ahead();
  bool can_afford_profile() const;
  Need review(planner::StepTimeMonitor::Advice advice);
  double uncorrected_seconds(double seconds, const planner::StepTimeModel& model);
  double recent_step_seconds();
  planner::Decision profile_and_choose(double step_seconds, bool is_first);
  planner::Decision check_and_choose(bool are_steps_slower);
  planner::ProposedPlan compare_afresh(const planner::Planner& planner, const planner::StepTimeModel& model,
                                       double least_gain);
  void restart_monitor(bool is_profile_new);

  int64_t step_;  // The last that has been trained.
  int64_t end_;
  parallel::Communicator& world_;
  ClusterProfiler profiler_;
  planner::PlanPolicy policy_;
  planner::Decision first_;
  std::map<int64_t, planner::Decision> scheduled_;  // By the step that they follow.
  planner::Candidate running_;

  std::optional<int64_t> profile_after_;
  std::vector<double> first_steps_;
  std::vector<double> first_updates_;  // This rank's, for each element.
  std::vector<std::vector<double>> expert_loads_;
  bool is_learning_ = false;
  bool skips_next_step_ = false;
  int64_t steps_beside_saves_ = 0;
  Need need_ = Need::nothing;

  // Only rank 0 uses these.
  planner::PlanTrials trials_;
  planner::StepTimeMonitor monitor_;
  std::optional<planner::ProposedPlan> proposal_;
  bool awaits_second_profile_ = false;
  double check_seconds_ = 0;  // What the last check of the ranks took.
};

}  // namespace braid::runtime
