#pragma once

#include "parallel/train_state.h"
#include "runtime/autotune/plan_controller.h"
#include "runtime/engine/plan_groups.h"

namespace braid {

/// A decision whose plan is known to fit, with its groups connected.
struct AppliedDecision {
  Decision decision;
  PlanGroups groups;
};

/// Carries out the pilot's decisions.
struct PlanSwitcher {
  /// Moves the state, if there is one yet, from its `current` plan to the decision's, connects that plan's
  /// groups, and rehearses it if it is in doubt. For as long as any rank runs out of memory, all retreat to a
  /// leaner plan. Collective.
  AppliedDecision settle(Decision decision, TrainState* state, Plan current) const;

  /// Holds this rank's allocator to what the decision leaves for tensors.
  void cap_memory(const Decision& decision, bool strict) const;

  const Model& model;
  const Job& job;
  const Placement& placement;
  PlanController& controller;

 private:
  PlanGroups connect(Decision& decision) const;
  std::optional<int> first_out_of_memory(const Decision& decision, TrainState* state) const;
};

}  // namespace braid
