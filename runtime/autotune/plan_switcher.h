// Moves a running job to a new plan.
#pragma once

#include "parallel/train_state.h"
#include "runtime/autotune/plan_controller.h"
#include "runtime/engine/plan_groups.h"

namespace braid::runtime {

/// A decision whose plan is known to fit, with its groups connected.
struct AppliedDecision {
  planner::Decision decision;
  PlanGroups groups;
};

/// Applies the controller's decisions.
class PlanSwitcher {
 public:
  using Starter = std::function<void(AppliedDecision&)>;

  PlanSwitcher(const Model& model, const DeviceAssignment& placement, PlanController& controller)
      : model_(model), placement_(placement), controller_(controller) {}

  /// Connects a first plan's groups, and makes a dry run if it may not fit. Here and below, for as long as
  /// any rank runs out of memory, all fall back to another plan. Collective.
  AppliedDecision prepare(planner::Decision decision) const;

  /// Reshards the state to the decision's plan, does the same, and calls `start`, which may also throw
  /// `RankOutOfMemory`. `layout` follows the state, even if there proves to be nothing to fall back to.
  void apply(planner::Decision decision, parallel::TrainState& state,
             std::unique_ptr<const parallel::Layout>& layout, const Starter& start) const;

  /// Limits this rank's allocator to what the decision leaves for tensors.
  void cap_memory(const planner::Decision& decision, bool strict) const;

 private:
  std::optional<int> try_to_start(const planner::Decision& decision, const parallel::Layout& layout,
                                  parallel::TrainState* state, const Starter& start) const;
  void charge_for_groups(planner::Decision& decision, int64_t taken_bytes) const;

  const Model& model_;
  const DeviceAssignment& placement_;
  PlanController& controller_;
};

}  // namespace braid::runtime
