#include "runtime/engine/step_guard.h"

#include <set>

#include "parallel/comm/agreement.h"

namespace braid::runtime {

// A block's transfers between replicas are confirmed in the tensor group first, and then among all the
// replicas that depend on each other. So whichever transfer comes next, a rank declines in the same way.
StepGuard::StepGuard(const parallel::Mesh& mesh, const PlanGroups& groups) : mesh_(mesh) {
  using enum parallel::Axis;
  parallel::Communicator* coupled = groups.find(groups.find(expert) != nullptr ? replicas : context);
  if (coupled == nullptr) {
    return;
  }
  parallel::GuardedGroup& outer = coupled_.emplace(*coupled);
  parallel::GuardedGroup& inner = guarded(groups.along(tensor));
  inner.pass_declines_to(outer);
  for (const parallel::Axis axis : {context, expert}) {
    if (parallel::Communicator* group = groups.find(axis)) {
      guarded(*group).confirm_in({&inner, &outer});
    }
  }
}

// A rank that withdraws declines once in each block. Its tensor group meets that at the block's next
// collective, or else in the confirmation that ends the block.
void StepGuard::attempt(const parallel::Action& action, parallel::Communicator* group,
                        const std::function<void()>& perform) {
  if (action.op == parallel::Op::exchange) {
    guarded(*group).set_partners(partners_in(action));
  }
  if (!has_withdrawn_ || action.op == parallel::Op::await) {
    try {
      if (!parallel::runs_out_of_memory(perform)) {
        if (group != nullptr && parallel::runs_block(action.op)) {
          guarded(*group).confirm();
          if (coupled_) {
            coupled_->confirm();
          }
        }
        return;
      }
    } catch (const parallel::TransferDeclined&) {
      has_withdrawn_ = true;
      return;
    }
    has_withdrawn_ = has_run_out_ = true;
  }
  if (group != nullptr) {
    guarded(*group).decline();
  }
}

// All the ranks of the other stages, as which of them get a message depends on sizes.
std::vector<int> StepGuard::partners_in(const parallel::Action& exchange) const {
  std::set<int> partners;
  for (const parallel::PipelineTransfer& p2p : exchange.p2p_transfers) {
    for (int tensor = 0; tensor < mesh_.degree(parallel::Axis::tensor, p2p.peer_stage); ++tensor) {
      partners.insert(mesh_.pipeline_index(p2p.peer_stage, tensor));
    }
  }
  return {partners.begin(), partners.end()};
}

}  // namespace braid::runtime
