// The search space: the values that each field of a plan may take.
#pragma once

#include "planner/cost/topology.h"
#include "planner/search/constraints.h"
#include "planner/search/rank_orders.h"

namespace braid::planner {

/// What the constraints leave open to a search, one part of a plan at a time. The arguments must outlive it.
class SearchSpace {
 public:
  /// Plans use just `ranks` of the profile's ranks, or without that number, any of them.
  SearchSpace(const Workload& workload, const Profile& profile, const parallel::PlanConstraints& constraints,
              std::optional<int> ranks);

  struct Degrees {
    parallel::Plan plan;  ///< Only its degrees are set, and its `rank_order` if they were made for one.
    bool has_order = false;
    bool is_widest = true;  ///< No choice has more replicas with the same other degrees.
  };

  /// Those with one tensor degree come first.
  const std::vector<Degrees>& degrees() const { return degrees_; }

  /// With the degrees, ZeRO stage, micro-batch and recompute all pinned there is one plan: what else is not
  /// pinned is even, or off.
  bool is_one_plan() const { return is_one_plan_; }

  /// Plans of these degrees that differ in which ranks they put where, or in their expert degree.
  std::vector<parallel::Plan> placements(const Degrees& degrees) const;
  /// For `Plan::replica_batches`: equal shares, and if some replicas are faster, shares in proportion.
  std::vector<std::vector<int64_t>> shares(const parallel::Plan& plan, const PlanTopology& topology) const;
  /// From the smallest up.
  std::vector<int64_t> micro_batches(const parallel::Plan& plan) const;
  std::vector<int> zero_stages(const parallel::Plan& plan) const;
  /// The cuts, if there is no choice of them.
  std::optional<std::vector<int>> fixed_cuts(const parallel::Plan& plan) const;

  /// Each device's speed on this model, where the fastest has 1.
  const std::vector<double>& speeds() const { return speeds_; }

 private:
  void list_uniform_degrees();
  void list_stage_degrees(std::optional<int> ranks);
  std::vector<int> replica_counts(int group) const;
  std::vector<int> expert_degrees(const parallel::Plan& plan) const;

  const Workload& workload_;
  const Profile& profile_;
  const parallel::PlanConstraints& constraints_;
  std::vector<double> speeds_;
  RankOrders orders_;
  std::vector<int> device_counts_;
  std::vector<Degrees> degrees_;
  bool is_one_plan_ = false;
};

/// The context degrees above 1 that are worth a search of their own on this many ranks, from the least up.
/// Short sequences are divided only `if_nothing_fits` otherwise.
std::vector<int> context_degrees(const ModelSpec& spec, const parallel::PlanConstraints& constraints,
                                 int ranks, bool if_nothing_fits);

/// Divides `batch` samples so that the replica to finish last, at these speeds, finishes as early as it can.
std::vector<int64_t> shares_by_speed(int64_t batch, const std::vector<double>& speeds);

}  // namespace braid::planner
