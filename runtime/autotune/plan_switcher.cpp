#include "runtime/autotune/plan_switcher.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "planner/cost/cluster.h"
#include "runtime/autotune/memory_dry_run.h"

namespace braid::runtime {

AppliedDecision PlanSwitcher::apply(planner::Decision decision, parallel::TrainState* state,
                                    parallel::Plan current) const {
  const ModelSpec& spec = model_.spec();
  while (true) {
    const parallel::Plan& plan = decision.choice.plan;
    if (state != nullptr) {
      parallel::reshard(state->slots, parallel::Layout(spec, std::exchange(current, plan)),
                        parallel::Layout(spec, plan), *placement_.world, placement_.device->id());
    }
    // A fallback compares plans as the planner prices them, so it is given the decision as it was made.
    planner::Decision connected = decision;
    PlanGroups groups = connect(connected);
    const std::optional<int> rank =
        controller_.needs_dry_run(connected) ? first_out_of_memory(connected, state) : std::nullopt;
    if (!rank) {
      return {std::move(connected), std::move(groups)};
    }
    decision = controller_.fall_back(decision, *rank, state != nullptr);
  }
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
  groups.warm_up(layout, device);
  const int64_t taken = placement_.sharers == 1 ? device.overhead_bytes() - before : 0;
  const int64_t allowed = planner::nccl_allowance(device.memory_bytes(), world.size());
  const auto excess =
      static_cast<int64_t>(largest_of(world, {std::max<double>(0, static_cast<double>(taken - allowed))})[0]);
  decision.tensor_bytes -= excess;
  decision.choice.memory.process += excess;
  decision.choice.fullest.process += excess;
  return groups;
}

std::optional<int> PlanSwitcher::first_out_of_memory(const planner::Decision& decision,
                                                     parallel::TrainState* state) const {
  const parallel::Layout layout(model_.spec(), decision.choice.plan);
  cap_memory(decision, /*strict=*/placement_.sharers == 1);
  const bool fitted =
      memory_dry_run(model_, controller_.profiler().config(), layout, placement_.world->rank(), state);
  cap_memory(decision, /*strict=*/false);
  const auto ran_out = gather_numbers(*placement_.world, {fitted ? 0.0 : 1.0});
  const auto first = std::ranges::find(ran_out, std::vector{1.0});
  return first == ran_out.end() ? std::nullopt : std::optional<int>(first - ran_out.begin());
}

void PlanSwitcher::cap_memory(const planner::Decision& decision, bool strict) const {
  // A cap that refuses nothing is set lower, to leave room for going over it.
  const int64_t headroom = strict || placement_.device->is_gpu() ? 0 : planner::allocator_slack(0);
  // A dry run has no snapshot, and so must leave room for it.
  const int64_t bytes = decision.tensor_bytes - headroom - (strict ? decision.choice.memory.snapshot : 0);
  placement_.device->cap_memory(bytes * placement_.sharers, strict);
}

}  // namespace braid::runtime
