// Profiles a running job's devices and links for the planner.
#pragma once

#include "planner/decision.h"
#include "runtime/autotune/autotune_config.h"
#include "runtime/autotune/block_profiler.h"
#include "runtime/autotune/profile_store.h"
#include "runtime/engine/resources.h"

namespace braid::runtime {

/// About how long a whole profile pauses a job whose steps take `step_seconds`.
double profiling_seconds(double step_seconds);

/// Keeps a running job's profile: what is known of its machines, from earlier in the run, from the cache and
/// from measuring. Calls that are not const are collective, need the engine released, and take the plan that
/// the state is laid out for. Each `step_seconds` is what the profile should predict for that plan.
class ClusterProfiler {
 public:
  ClusterProfiler(const Model& model, AutotuneConfig config, const Resources& resources,
                  parallel::Communicator& world);

  const AutotuneConfig& config() const { return config_; }

  planner::Profile profile() const { return profile_.with_slowdowns(slowdowns_); }
  planner::Planner planner(const parallel::PlanConstraints& constraints) const {
    return {workload_, profile(), constraints};
  }
  /// Whether its times are measured, in this run or an earlier one.
  bool is_measured() const { return !profile_.devices.front().blocks.empty(); }
  /// What this run learnt before it was resumed, as far as that holds for these nodes.
  const std::optional<planner::StepTimeModel>& earlier_model() const { return earlier_model_; }
  bool has_run_on_these_nodes() const { return earlier_model_ && has_same_nodes_; }

  /// A job that resumes or recovers keeps an earlier profile of the same nodes, unless the step is much
  /// slower.
  bool keep_if_it_predicts(const parallel::Plan& current, double step_seconds);

  /// Measures everything, given this rank's update time for each element, if known. If a rank runs out of
  /// memory, the rest is left as estimated, and it returns that rank.
  std::optional<int> measure(const parallel::Plan& current, double step_seconds,
                             std::optional<double> update_seconds, bool keeps_blocks);

  struct Changes {
    std::vector<planner::SpeedChange> ranks;
    bool has_network_changed = false;

    bool any() const { return !ranks.empty() || has_network_changed; }
  };

  /// Times the ranks and the links again, and changes the profile only if they have changed. A slow rank
  /// counts only if that has lasted: `are_steps_slower`, or it was slow the last time too. Until then it is a
  /// suspect.
  Changes check(const parallel::Plan& current, double step_seconds, bool are_steps_slower);
  bool has_stragglers() const { return std::ranges::max(slowdowns_) > 1; }
  bool has_suspects() const { return std::ranges::count(is_suspect_, true) > 0; }

  /// From now on, plans are priced for these loads of the experts.
  void set_expert_loads(std::vector<std::vector<double>> loads) {
    workload_.set_expert_loads(std::move(loads));
  }

  /// Notes what the processes take outside tensors, which grows with each new plan.
  void measure_processes(bool has_run);

  /// Returns a note if the cache refuses the profile.
  std::string write_to_cache(const std::string& text) const { return cache_.write(text); }

 private:
  void adopt_earlier_profile();
  ProfilingBudget profiling_budget(const parallel::Plan& current, double seconds) const;
  void measure_updates(const parallel::Plan& current, std::optional<double> seconds);
  std::vector<planner::SpeedChange> check_ranks(const parallel::Plan& current, double seconds,
                                                bool has_lasted);
  planner::Profile with_new_links(const parallel::Plan& current);
  void measure_likely_collectives(const parallel::Plan& current, double step_seconds);
  void match(const parallel::Plan& current, double step_seconds);

  const Model& model_;
  AutotuneConfig config_;
  parallel::Communicator& world_;
  planner::Workload workload_;
  planner::Profile profile_;                             // As if no rank were a straggler.
  std::vector<planner::NodeProfile> nodes_as_measured_;  // Before their links were scaled to match a step.
  std::vector<double> slowdowns_;
  std::vector<bool> is_suspect_;
  CachedProfile cache_;
  std::optional<planner::StepTimeModel> earlier_model_;
  bool has_same_nodes_ = false;  // As the earlier profile had.
};

}  // namespace braid::runtime
