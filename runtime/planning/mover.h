#pragma once

#include "parallel/state.h"
#include "runtime/planning/pilot.h"

namespace braid {

/// Carries out the pilot's decisions.
struct Mover {
  /// Moves the state, if there is one yet, from its `current` plan to the decision's, and rehearses that if
  /// it is in doubt. For as long as any rank runs out of memory, all retreat to a leaner plan. Collective.
  Decision settle(Decision decision, TrainState* state, Plan current) const;

  /// Holds this rank's allocator to what the decision leaves for tensors.
  void cap_memory(const Decision& decision, bool strict) const;

  const Model& model;
  const Job& job;
  const Placement& placement;
  Pilot& pilot;

 private:
  std::optional<int> first_out_of_memory(const Decision& decision, TrainState* state) const;
};

}  // namespace braid
