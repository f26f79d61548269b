// Quick estimates of time and memory, with which the search prunes plans.
#pragma once

#include <optional>

#include "planner/cost/memory.h"
#include "planner/search/constraints.h"

namespace braid::planner {

/// Estimates a plan that lacks only its pipeline cuts and its recompute, far faster than the simulator can.
/// Its formulas leave out what is hard to foresee, so they err low, in time and in memory. A search uses them
/// to decide what is worth simulating. The arguments must outlive it.
class AnalyticCostModel {
 public:
  /// Each rank is to keep `reserve` bytes free, beyond what the formulas count.
  AnalyticCostModel(const Workload& workload, const Profile& profile, const PlanTopology& topology,
                    const parallel::PlanConstraints& constraints, parallel::Plan plan, int64_t reserve = 0);

  /// A step's time if layers could be cut anywhere. Empty if no cut could fit in memory.
  std::optional<double> ideal_seconds() const;

  /// The cuts that make the slowest stage as fast as it can be while all fit, if any do.
  std::optional<std::vector<int>> fastest_cuts() const;
  /// Those that leave the fullest stage the most room.
  std::vector<int> lowest_memory_cuts() const;
  /// How full that stage is, with all the recompute that the constraints allow.
  double least_fullness(const std::vector<int>& cuts) const;

  struct Estimate {
    parallel::Plan plan;
    double seconds = 0;
  };

  /// The plan with these cuts, and in each stage the least recompute that fits. Empty if none does.
  std::optional<Estimate> with_cuts(const std::vector<int>& cuts) const;

  /// The fewest and the most layers that the constraints let a stage of these blocks recompute.
  std::pair<int64_t, int64_t> recompute_bounds(int stage, Range blocks) const;

 private:
  struct ReplicaClass {
    int64_t share;
    // These are by tensor group and kind: for its largest micro-batch, and for its mean one.
    std::vector<const std::vector<BlockDescription>*> blocks;
    std::vector<std::vector<BlockSeconds>> seconds;
  };

  // One stage slot's times. Transfers count as far as they cannot hide behind its passes.
  struct StageSeconds {
    double pass = 0;  // One micro-batch, forward and backward.
    double once = 0;  // In each step.
    double p2p = 0;
    double update = 0;
  };

  int64_t bytes(int replica_class, int stage, Range blocks, int64_t recomputed) const;
  double fullness(int stage, Range blocks, int64_t recomputed) const;
  std::optional<int64_t> least_recompute(int stage, Range blocks) const;
  StageSeconds stage_seconds(int replica_class, int stage, Range blocks, int64_t recomputed,
                             double part = 1) const;
  double step_seconds(const std::vector<StageSeconds>& stages) const;

  const Workload& workload_;
  const Profile& profile_;
  const PlanTopology& topology_;
  const parallel::PlanConstraints& constraints_;
  parallel::Plan plan_;
  int64_t reserve_;
  int micro_batches_;
  std::vector<ReplicaClass> replica_classes_;
};

}  // namespace braid::planner
