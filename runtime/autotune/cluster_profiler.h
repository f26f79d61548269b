// Profiles a running job's devices and links for the planner.
#pragma once

#include "planner/decision.h"
#include "runtime/autotune/autotune_config.h"
#include "runtime/autotune/block_profiler.h"
#include "runtime/autotune/profile_store.h"
#include "runtime/engine/resources.h"

namespace braid::runtime {

/// Keeps a running job's profile: what is known of its machines, from the cache and from measuring. Calls
/// that measure are collective, need the engine released, and take the plan that the state is laid out
/// for.
class ClusterProfiler {
 public:
  /// Collective.
  ClusterProfiler(const Model& model, AutotuneConfig config, const Resources& resources,
                  parallel::Communicator& world);

  const AutotuneConfig& config() const { return config_; }

  planner::Planner planner(const parallel::PlanConstraints& constraints) const {
    return {workload_, profile_.with_slowdowns(slowdowns_), constraints};
  }
  /// Whether its times are measured, in this run or an earlier one.
  bool is_measured() const { return !profile_.devices.front().blocks.empty(); }

  /// Measures everything, given the running plan's real step and this rank's update for each element, if
  /// known. After a recovery, a cached profile that predicts the step is kept instead.
  void measure(const parallel::Plan& current, double step_seconds, std::optional<double> update_seconds);

  /// Times each rank, and returns those that have become slower or faster.
  std::vector<planner::SpeedChange> check_ranks(const parallel::Plan& current, double step_seconds);
  bool has_stragglers() const { return std::ranges::max(slowdowns_) > 1; }

  /// Times the links again, and scales the devices' times to match the running plan's real step.
  void update(const parallel::Plan& current, double step_seconds);

  /// Writes the profile to a file, and on rank 0 to the cache. Returns a note if the cache refuses it.
  std::string save(const std::filesystem::path& file) const;
  /// Removes it from the cache, and keeps it out, as its predictions were wrong.
  void discard_cached_profile() { cache_.forget(); }

 private:
  bool cached_profile_suffices(const parallel::Plan& current, double step_seconds) const;
  ProfilingBudget profiling_budget(const parallel::Plan& current, double seconds) const;
  void measure_updates(const parallel::Plan& current, std::optional<double> seconds);
  void measure_processes(bool has_run);

  const Model& model_;
  AutotuneConfig config_;
  parallel::Communicator& world_;
  planner::Workload workload_;
  planner::Profile profile_;  // As if no rank were a straggler.
  std::vector<double> slowdowns_;
  CachedProfile cache_;
};

}  // namespace braid::runtime
