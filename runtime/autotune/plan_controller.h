#pragma once

#include <map>

#include "planner/step_time_monitor.h"
#include "runtime/autotune/cluster_profiler.h"

namespace braid {

struct Decision {
  Candidate choice;
  std::string reason;
  std::vector<Candidate> shortlist;  ///< On rank 0, the best few, if the choice came from a profile.
  PlanConstraints constraints;       ///< Those in force.
  int64_t tensor_bytes = 0;          ///< What this rank's limit leaves for tensors.
  int64_t switch_bytes = 0;          ///< The fullest rank's peak as the state moves to the choice.
  int64_t snapshot_bytes = 0;        ///< The largest rank's, if the job would save in the background.
  bool snapshot_fits = false;
};

/// Decides which plan a running job is on. It starts on one that is sure to fit, times the first steps,
/// measures the alternatives and chooses. From then on it watches: it goes back from a plan that proves
/// slower, and moves work off a rank that lags. Given a history of switches, it replays that instead.
///
/// Rank 0 searches and tells the others, so all come to the same decisions. The constructor, `decide` and
/// `fall_back` are collective.
class PlanController {
 public:
  /// Plans the job's `steps`, counted from 0, and throws now if any pin on the way cannot hold.
  PlanController(const Model& model, const Job& job, const Resources& resources, Range steps,
                 Communicator& world);

  const Decision& first_decision() const { return first_; }
  const ClusterProfiler& profiler() const { return profiler_; }

  /// Notes a step's time, and that of this rank's update for each element. Gives the median step since the
  /// last decision, once there have been enough to check its prediction by.
  std::optional<double> observe(double step_seconds, std::optional<double> update_seconds);
  /// Leaves the next step's time out of the watch, as a save will run beside it.
  void excuse_next_step() { skips_next_step_ = true; }
  /// Whether `observe` has a use for the update's time, for which a GPU must be waited for.
  bool is_profiling() const { return profile_after_.has_value(); }

  bool has_decision_after(int64_t step) const;

  /// Call it with the engine retired, as measuring needs its memory.
  Decision decide(int64_t step, const Plan& current);

  /// Whether a plan should be rehearsed: it is near the limit, or a prediction has already proved too low.
  bool needs_dry_run(const Decision& decision) const;
  /// What to do as `rank` ran out of memory rehearsing a plan, to which the state may have been moved. Throws
  /// if the pins leave nothing leaner.
  Decision fall_back(const Decision& failed, int rank, bool state_has_moved);

 private:
  struct Choice {
    Plan plan;
    std::string reason;
    std::vector<Candidate> shortlist;
  };

  Decision agree(const PlanConstraints& constraints, const std::optional<Plan>& current,
                 const std::function<Choice(const Planner&)>& choose);
  void count_snapshot(Decision& decision, const Planner& planner) const;
  std::vector<Candidate> by_preference(const Planner& planner, std::vector<Candidate> candidates) const;
  void plan_ahead();
  Decision choose_from_profile(int64_t step, const Plan& current, const std::string& cause,
                               double least_gain);
  Decision replan(int64_t step, const Plan& current);

  const Job& job_;
  Range steps_;
  Communicator& world_;
  ClusterProfiler profiler_;
  bool wants_snapshot_;
  std::optional<int64_t> spare_host_bytes_;  // If the ranks are on GPUs, whose snapshots are on the host.
  Decision first_;
  std::map<int64_t, Decision> replay_;  // By the step that they follow.

  std::optional<int64_t> profile_after_;
  std::vector<double> first_steps_;
  std::vector<double> first_updates_;  // This rank's, for each element.

  StepTimeMonitor monitor_;
  bool is_monitoring_ = false;
  bool skips_next_step_ = false;
  StepTimeMonitor::Advice advice_ = StepTimeMonitor::Advice::keep_plan;
  std::vector<Plan> proven_;    // Those that have run, the latest last.
  std::vector<Plan> rejected_;  // Those that have proved slow or too large.
  bool has_run_out_of_memory_ = false;
};

}  // namespace braid
