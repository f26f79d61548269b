// Fits the cost model's constants to measured step times.
#pragma once

#include <memory>

#include "parallel/plan/plan.h"
#include "planner/cost/cluster.h"
#include "planner/cost/workload.h"

namespace braid::planner {

/// A step that someone has timed.
struct MeasuredRun {
  std::shared_ptr<const ModelSpec> spec;
  std::shared_ptr<const Workload> workload;
  parallel::Plan plan;
  std::vector<int> nodes;  ///< For each node that it ran on, in order, the cluster's group that it is like.
  int devices = 1;         ///< On each of them.
  double seconds = 0;
  std::string origin;  ///< "runs.csv:14"
};

double predicted_seconds(const Cluster& cluster, const MeasuredRun& run);

/// The cluster with the constants that best explain the runs. Groups share them, except that each that has
/// runs may differ from the others in its efficiencies.
Cluster calibrated(const Cluster& cluster, const std::vector<MeasuredRun>& runs);

}  // namespace braid::planner
