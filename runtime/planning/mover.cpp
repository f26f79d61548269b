#include "runtime/planning/mover.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "runtime/planning/rehearsal.h"

namespace braid {

Decision Mover::settle(Decision decision, TrainState* state, Plan current) const {
  const ModelSpec& spec = model.spec();
  while (true) {
    const Plan& plan = decision.choice.plan;
    if (state != nullptr) {
      reshard(state->fields, Layout(spec, std::exchange(current, plan)), Layout(spec, plan), *placement.world,
              placement.device->id());
    }
    const std::optional<int> rank =
        pilot.doubts(decision) ? first_out_of_memory(decision, state) : std::nullopt;
    if (!rank) return decision;
    decision = pilot.retreat(decision, *rank, state != nullptr);
  }
}

std::optional<int> Mover::first_out_of_memory(const Decision& decision, TrainState* state) const {
  const Layout layout(model.spec(), decision.choice.plan);
  cap_memory(decision, /*strict=*/placement.sharers == 1);
  const bool fitted = rehearse(model, job, layout, placement.world->rank(), state);
  cap_memory(decision, /*strict=*/false);
  const std::vector<std::string> verdicts = gather_text(*placement.world, fitted ? "" : "ran out");
  const auto first = std::ranges::find_if_not(verdicts, &std::string::empty);
  return first == verdicts.end() ? std::nullopt : std::optional<int>(first - verdicts.begin());
}

void Mover::cap_memory(const Decision& decision, bool strict) const {
  // A cap that refuses nothing is set lower, to leave room for going over it.
  const int64_t headroom = strict || placement.device->is_gpu() ? 0 : allocator_slack(0);
  // A rehearsal has no snapshot, and so must leave room for it.
  const int64_t bytes = decision.tensor_bytes - headroom - (strict ? decision.choice.memory.snapshot : 0);
  placement.device->cap_memory(bytes * placement.sharers, strict);
}

}  // namespace braid
