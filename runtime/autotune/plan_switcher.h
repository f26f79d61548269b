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
  PlanSwitcher(const Model& model, const DeviceAssignment& placement, PlanController& controller)
      : model_(model), placement_(placement), controller_(controller) {}

  /// Reshards the state, if there is one yet, from its `current` plan to the decision's, connects that plan's
  /// groups, and makes a dry run if it may not fit. For as long as any rank runs out of memory, all fall back
  /// to a plan that uses less. Collective.
  AppliedDecision apply(planner::Decision decision, parallel::TrainState* state,
                        parallel::Plan current) const;

  /// Limits this rank's allocator to what the decision leaves for tensors.
  void cap_memory(const planner::Decision& decision, bool strict) const;

 private:
  PlanGroups connect(planner::Decision& decision) const;
  std::optional<int> first_out_of_memory(const planner::Decision& decision,
                                         parallel::TrainState* state) const;

  const Model& model_;
  const DeviceAssignment& placement_;
  PlanController& controller_;
};

}  // namespace braid::runtime
