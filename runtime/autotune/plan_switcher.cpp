#include "runtime/autotune/plan_switcher.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "parallel/reshard.h"
#include "planner/cost/cluster.h"
#include "runtime/autotune/memory_dry_run.h"

namespace braid::runtime {

AppliedDecision PlanSwitcher::prepare(planner::Decision decision) const {
  while (true) {
    const parallel::Layout layout(model_.spec(), decision.choice.plan);
    std::optional<AppliedDecision> prepared;
    const std::optional<int> rank = try_to_start(
        decision, layout, nullptr, [&](AppliedDecision& applied) { prepared = std::move(applied); });
    if (prepared) {
      return std::move(*prepared);
    }
    decision = controller_.fall_back(decision, rank.value_or(0), std::nullopt);
  }
}

void PlanSwitcher::apply(planner::Decision decision, parallel::TrainState& state,
                         std::unique_ptr<const parallel::Layout>& layout, const Starter& start) const {
  while (true) {
    std::optional<int> rank = parallel::rank_out_of_memory_in([&] {
      auto target = std::make_unique<const parallel::Layout>(model_.spec(), decision.choice.plan);
      parallel::reshard(state.slots, *layout, *target, *placement_.world, placement_.device->id());
      layout = std::move(target);
    });
    rank = rank ? rank : try_to_start(decision, *layout, &state, start);
    if (!rank) {
      return;
    }
    placement_.device->trim_memory();
    decision = controller_.fall_back(decision, *rank, layout->plan());
  }
}

// Returns a rank that has run out of memory. It changes only a copy of the decision, as a fallback compares
// plans as the planner prices them.
std::optional<int> PlanSwitcher::try_to_start(const planner::Decision& decision,
                                              const parallel::Layout& layout, parallel::TrainState* state,
                                              const Starter& start) const {
  const kernels::Device& device = *placement_.device;
  const int64_t overhead_before = device.is_gpu() ? device.overhead_bytes() : 0;
  AppliedDecision applied{decision, PlanGroups(layout, *placement_.world)};
  return parallel::rank_out_of_memory_in([&] {
    if (device.is_gpu()) {
      applied.groups.warm_up(layout, device, *placement_.world);
      charge_for_groups(applied.decision,
                        placement_.sharers == 1 ? device.overhead_bytes() - overhead_before : 0);
    }
    if (controller_.needs_dry_run(applied.decision)) {
      cap_memory(applied.decision, /*strict=*/placement_.sharers == 1);
      const bool fitted =
          memory_dry_run(model_, controller_.profiler().config(), layout, placement_.world->rank(), state);
      cap_memory(applied.decision, /*strict=*/false);
      require_memory(*placement_.world, !fitted);
    }
    start(applied);
  });
}

// If the groups take more of a GPU than the planner has allowed them, the decision leaves less for tensors.
void PlanSwitcher::charge_for_groups(planner::Decision& decision, int64_t taken_bytes) const {
  parallel::Communicator& world = *placement_.world;
  const int64_t allowed = planner::nccl_allowance(placement_.device->memory_bytes(), world.size());
  const auto excess = static_cast<int64_t>(
      largest_of(world, {std::max<double>(0, static_cast<double>(taken_bytes - allowed))})[0]);
  decision.tensor_bytes -= excess;
  decision.choice.memory.process += excess;
  decision.choice.fullest.process += excess;
}

void PlanSwitcher::cap_memory(const planner::Decision& decision, bool strict) const {
  // A cap that refuses nothing is set lower, to leave room for going over it.
  const int64_t headroom = strict || placement_.device->is_gpu() ? 0 : planner::allocator_slack(0);
  // A dry run has no snapshot, and so must leave room for it.
  const int64_t bytes = decision.tensor_bytes - headroom - (strict ? decision.choice.memory.snapshot : 0);
  placement_.device->cap_memory(bytes * placement_.sharers, strict);
}

}  // namespace braid::runtime
