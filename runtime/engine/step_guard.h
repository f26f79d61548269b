// Ends a step cleanly on all ranks after one has run out of memory.
#pragma once

#include <map>

#include "parallel/comm/guarded_group.h"
#include "parallel/plan/program.h"
#include "runtime/engine/plan_groups.h"

namespace braid::runtime {

/// Follows one rank through one run of its program. Once the rank has run out of memory, or a peer has
/// declined a transfer, it withdraws: it computes nothing more, and declines each transfer that remains. That
/// needs no memory, and reaches every rank that would otherwise wait for it.
class StepGuard {
 public:
  /// The arguments must outlive it.
  StepGuard(const parallel::Mesh& mesh, const PlanGroups& groups);

  /// What the program's actions must use in place of `group`.
  parallel::GuardedGroup& guarded(parallel::Communicator& group) {
    return groups_.try_emplace(&group, group).first->second;
  }

  /// Calls `perform`, unless the rank has withdrawn. `group` is the one that the action transfers in, if any.
  void attempt(const parallel::Action& action, parallel::Communicator* group,
               const std::function<void()>& perform);

  bool has_withdrawn() const { return has_withdrawn_; }
  bool has_run_out() const { return has_run_out_; }

 private:
  std::vector<int> partners_in(const parallel::Action& exchange) const;

  const parallel::Mesh& mesh_;
  std::map<parallel::Communicator*, parallel::GuardedGroup> groups_;
  std::optional<parallel::GuardedGroup> coupled_;  // The replicas that transfer to each other within blocks.
  bool has_withdrawn_ = false;
  bool has_run_out_ = false;
};

}  // namespace braid::runtime
