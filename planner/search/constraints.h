#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/plan/plan.h"
#include "support/error.h"

namespace braid {

/// The parts of a plan that the user has chosen. The planner chooses the rest.
struct PlanConstraints {
  std::optional<int> data;
  std::optional<int> tensor;
  std::optional<int> pipeline;
  std::optional<int> zero;
  std::optional<int64_t> micro_batch;
  std::optional<double> recompute;
  std::optional<std::vector<int>> stage_blocks;
  std::optional<std::vector<int>> stage_recompute;
  std::optional<std::vector<int64_t>> replica_batches;
  std::optional<RankPlacement> placement;
  std::optional<std::vector<Range>> rank_order;
  std::optional<int64_t> memory_limit;  ///< For each rank's whole process.
  std::optional<bool> offload;
  std::optional<Schedule> schedule;
  std::optional<int> virtual_stages;  ///< Only with an interleaved schedule.
  std::optional<int> zero_group;
  std::optional<bool> sequence_parallel;
  std::optional<bool> selective_recompute;

  /// For messages, each key as the user wrote it: "tensor" gives "job.toml:14: parallel.tensor".
  std::map<std::string, std::string> subjects;

  /// Pins that leave only `plan`.
  static PlanConstraints exactly(const Plan& plan);

  /// These pins, with what they leave open taken from `earlier`. The degrees go together: naming one of
  /// them drops all the earlier ones, and the lists that depend on them.
  PlanConstraints over(const PlanConstraints& earlier) const;

  std::string subject(const std::string& key) const;
  /// Whether any part of the plan is pinned.
  bool constrains() const;
  bool allows(const Plan& degrees) const;

  /// Gives a plan the pinned options, and leaves the others off.
  void set_options(Plan& plan) const;
  /// Has each of a plan's stages recompute so many layers. A pinned fraction is kept as it was written.
  void set_recompute(Plan& plan, const std::vector<int>& counts) const;
};

/// Throws bad input if the pins contradict the model, the batch or each other.
void check_pins(const ModelSpec& spec, int64_t batch, const PlanConstraints& constraints);

/// Every data × tensor × pipeline that uses just so many ranks, suits the model and keeps the pins, as plans
/// with only their degrees set.
std::vector<Plan> possible_degrees(const ModelSpec& spec, const PlanConstraints& constraints, int ranks);

/// Says why there are none, on the ranks that `holder`, such as "the job", has.
Error no_degrees(const ModelSpec& spec, const PlanConstraints& constraints, int ranks,
                 const std::string& holder);

/// The largest tensor degree, up to `most`, that the model allows.
int largest_tensor_degree(const ModelSpec& spec, int most);

}  // namespace braid
