#include "runtime/autotune/plan_switcher.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "parallel/reshard.h"
#include "planner/cost/cluster.h"
#include "runtime/autotune/memory_dry_run.h"

namespace braid::runtime {

AppliedDecision PlanSwitcher::prepare(planner::Decision decision) const {
  while (true) {
    try {
      return connect_and_dry_run(decision, nullptr);
    } catch (const parallel::RankOutOfMemory& error) {
      decision = controller_.fall_back(decision, error.rank(), std::nullopt);
    }
  }
}

void PlanSwitcher::apply(planner::Decision decision, parallel::TrainState& state,
                         std::unique_ptr<const parallel::Layout>& layout,
                         const std::function<void(AppliedDecision&)>& start) const {
  while (true) {
    try {
      auto target = std::make_unique<const parallel::Layout>(model_.spec(), decision.choice.plan);
      parallel::reshard(state.slots, *layout, *target, *placement_.world, placement_.device->id());
      layout = std::move(target);
      AppliedDecision applied = connect_and_dry_run(decision, &state);
      start(applied);
      return;
    } catch (const parallel::RankOutOfMemory& error) {
      placement_.device->trim_memory();
      decision = controller_.fall_back(decision, error.rank(), layout->plan());
    }
  }
}

// It changes a copy of the decision, as a fallback compares plans as the planner prices them.
AppliedDecision PlanSwitcher::connect_and_dry_run(planner::Decision decision,
                                                  parallel::TrainState* state) const {
  PlanGroups groups = connect(decision);
  if (controller_.needs_dry_run(decision)) {
    const parallel::Layout layout(model_.spec(), decision.choice.plan);
    cap_memory(decision, /*strict=*/placement_.sharers == 1);
    const bool fitted =
        memory_dry_run(model_, controller_.profiler().config(), layout, placement_.world->rank(), state);
    cap_memory(decision, /*strict=*/false);
    require_memory(*placement_.world, !fitted);
  }
  return {std::move(decision), std::move(groups)};
}

// If the groups take more of a GPU than the planner has allowed them, the decision leaves less for tensors.
PlanGroups PlanSwitcher::connect(planner::Decision& decision) const {
  const parallel::Layout layout(model_.spec(), decision.choice.plan);
  const kernels::Device& device = *placement_.device;
  parallel::Communicator& world = *placement_.world;
  if (!device.is_gpu()) {
    return {layout, world};
  }

  const int64_t before = device.overhead_bytes();
  PlanGroups groups(layout, world);
  groups.warm_up(layout, device, world);
  const int64_t taken = placement_.sharers == 1 ? device.overhead_bytes() - before : 0;
  const int64_t allowed = planner::nccl_allowance(device.memory_bytes(), world.size());
  const auto excess =
      static_cast<int64_t>(largest_of(world, {std::max<double>(0, static_cast<double>(taken - allowed))})[0]);
  decision.tensor_bytes -= excess;
  decision.choice.memory.process += excess;
  decision.choice.fullest.process += excess;
  return groups;
}

void PlanSwitcher::cap_memory(const planner::Decision& decision, bool strict) const {
  // A cap that refuses nothing is set lower, to leave room for going over it.
  const int64_t headroom = strict || placement_.device->is_gpu() ? 0 : planner::allocator_slack(0);
  // A dry run has no snapshot, and so must leave room for it.
  const int64_t bytes = decision.tensor_bytes - headroom - (strict ? decision.choice.memory.snapshot : 0);
  placement_.device->cap_memory(bytes * placement_.sharers, strict);
}

}  // namespace braid::runtime
