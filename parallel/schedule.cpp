#include "parallel/schedule.h"

#include <algorithm>

namespace braid {

std::vector<Tick> schedule(int stages, int micro_batches, Purpose purpose) {
  const bool training = purpose == Purpose::train;
  std::vector<int> forwards(stages, 0);
  std::vector<int> backwards(stages, 0);

  // A stage runs ahead by one micro-batch for each stage from itself to the last, which bounds its memory.
  const auto next_pass = [&](int stage) -> std::optional<Pass> {
    const bool may_run_ahead = !training || forwards[stage] - backwards[stage] < stages - stage;
    if (forwards[stage] < micro_batches && may_run_ahead) {
      if (stage == 0 || forwards[stage - 1] > forwards[stage]) return Pass{forwards[stage], false};
    } else if (training && backwards[stage] < forwards[stage]) {
      if (stage == stages - 1 || backwards[stage + 1] > backwards[stage]) return Pass{backwards[stage], true};
    }
    return std::nullopt;
  };

  std::vector<Tick> ticks;
  while (true) {
    Tick tick(stages);
    for (int stage = 0; stage < stages; ++stage) tick[stage] = next_pass(stage);
    if (std::ranges::none_of(tick, [](const auto& pass) { return pass.has_value(); })) return ticks;
    for (int stage = 0; stage < stages; ++stage) {
      if (const auto& pass = tick[stage]) ++(pass->backward ? backwards : forwards)[stage];
    }
    ticks.push_back(std::move(tick));
  }
}

}  // namespace braid
