// When a running job chooses a plan. planner/plan_policy.h has the rules by which it chooses.
#pragma once

#include <map>

#include "planner/plan_policy.h"
#include "planner/step_time_monitor.h"
#include "runtime/autotune/cluster_profiler.h"

namespace braid::runtime {

/// Keeps a job on a good plan. It starts on one that is sure to fit, times the first steps, profiles the
/// alternatives and chooses. It then monitors the steps: it rolls back a plan that proves slower, and moves
/// work off a straggler. A job with [[switch]] tables follows those instead.
///
/// Rank 0 searches and broadcasts the result, so all ranks have the same decisions. The constructor, `decide`
/// and `fall_back` are collective.
class PlanController {
 public:
  /// Plans the job's `steps`, counted from 0, and throws now if any constraint on the way cannot be met.
  PlanController(const Model& model, const AutotuneConfig& config, const Resources& resources, Range steps,
                 parallel::Communicator& world);

  const planner::Decision& first_decision() const { return first_; }
  const ClusterProfiler& profiler() const { return profiler_; }

  /// Records a step's time, and that of this rank's update for each element. A step with more or less `work`
  /// than an average one counts as the time that an average one would have taken. Returns the median step
  /// since the last decision, once there have been enough steps to check its prediction.
  std::optional<double> observe(double seconds, double work, std::optional<double> update_seconds);
  /// Hides the next step's time from the monitor, as a save will run beside it.
  void ignore_next_step() { skips_next_step_ = true; }
  /// Whether `observe` needs the update's time, for which the caller must wait for a GPU.
  bool is_profiling() const { return profile_after_.has_value(); }

  bool has_decision_after(int64_t step) const;
  /// Call it with the engine released, as profiling needs its memory.
  planner::Decision decide(int64_t step, const parallel::Plan& current);

  bool needs_dry_run(const planner::Decision& decision) const {
    return policy_.needs_dry_run(decision.choice);
  }
  /// The next decision after `rank` ran out of memory in a dry run, for which the state may have been
  /// resharded. It gives up the snapshot first, and then the plan. Throws if no plan uses less memory.
  planner::Decision fall_back(const planner::Decision& failed, int rank, bool state_has_moved);

 private:
  const AutotuneConfig& config() const { return profiler_.config(); }
  /// Calls `choose` on rank 0, and returns its choice on all ranks.
  planner::Decision agree(const parallel::PlanConstraints& constraints,
                          const std::optional<parallel::Plan>& current,
                          const std::function<planner::ProposedPlan(const planner::Planner&)>& choose);
  void plan_ahead();
  planner::Decision maybe_replan(int64_t step, const parallel::Plan& current);

  Range steps_;
  parallel::Communicator& world_;
  ClusterProfiler profiler_;
  planner::PlanPolicy policy_;
  planner::Decision first_;
  std::map<int64_t, planner::Decision> scheduled_;  // By the step that they follow.

  std::optional<int64_t> profile_after_;
  std::vector<double> first_steps_;
  std::vector<double> first_updates_;  // This rank's, for each element.

  planner::StepTimeMonitor monitor_;
  double variable_share_ = 1;  // The part of a step's time that follows its work.
  bool is_monitoring_ = false;
  bool skips_next_step_ = false;
  planner::StepTimeMonitor::Advice advice_ = planner::StepTimeMonitor::Advice::keep_plan;
};

}  // namespace braid::runtime
