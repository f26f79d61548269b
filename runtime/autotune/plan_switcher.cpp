#include "runtime/autotune/plan_switcher.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "planner/cost/cluster.h"
#include "runtime/autotune/memory_dry_run.h"

namespace braid {

AppliedDecision PlanSwitcher::settle(Decision decision, TrainState* state, Plan current) const {
  const ModelSpec& spec = model.spec();
  while (true) {
    const Plan& plan = decision.choice.plan;
    if (state != nullptr) {
      reshard(state->slots, Layout(spec, std::exchange(current, plan)), Layout(spec, plan), *placement.world,
              placement.device->id());
    }
    // A retreat compares plans as the planner prices them, so it is given the decision as it was made.
    Decision connected = decision;
    PlanGroups groups = connect(connected);
    const std::optional<int> rank =
        controller.needs_dry_run(connected) ? first_out_of_memory(connected, state) : std::nullopt;
    if (!rank) {
      return {std::move(connected), std::move(groups)};
    }
    decision = controller.fall_back(decision, *rank, state != nullptr);
  }
}

// If the groups take more of a GPU than the planner has allowed them, the decision leaves less for tensors.
PlanGroups PlanSwitcher::connect(Decision& decision) const {
  const Layout layout(model.spec(), decision.choice.plan);
  const Device& device = *placement.device;
  Communicator& world = *placement.world;
  if (!device.is_gpu()) {
    return {layout, world};
  }

  const int64_t before = device.overhead_bytes();
  PlanGroups groups(layout, world);
  groups.warm_up(layout, device);
  const int64_t taken = placement.sharers == 1 ? device.overhead_bytes() - before : 0;
  const int64_t allowed = nccl_allowance(device.memory_bytes(), world.size());
  const auto excess =
      static_cast<int64_t>(largest_of(world, {std::max<double>(0, static_cast<double>(taken - allowed))})[0]);
  decision.tensor_bytes -= excess;
  decision.choice.memory.process += excess;
  decision.choice.fullest.process += excess;
  return groups;
}

std::optional<int> PlanSwitcher::first_out_of_memory(const Decision& decision, TrainState* state) const {
  const Layout layout(model.spec(), decision.choice.plan);
  cap_memory(decision, /*strict=*/placement.sharers == 1);
  const bool fitted = memory_dry_run(model, job, layout, placement.world->rank(), state);
  cap_memory(decision, /*strict=*/false);
  const std::vector<std::string> verdicts = gather_text(*placement.world, fitted ? "" : "ran out");
  const auto first = std::ranges::find_if_not(verdicts, &std::string::empty);
  return first == verdicts.end() ? std::nullopt : std::optional<int>(first - verdicts.begin());
}

void PlanSwitcher::cap_memory(const Decision& decision, bool strict) const {
  // A cap that refuses nothing is set lower, to leave room for going over it.
  const int64_t headroom = strict || placement.device->is_gpu() ? 0 : allocator_slack(0);
  // A rehearsal has no snapshot, and so must leave room for it.
  const int64_t bytes = decision.tensor_bytes - headroom - (strict ? decision.choice.memory.snapshot : 0);
  placement.device->cap_memory(bytes * placement.sharers, strict);
}

}  // namespace braid
