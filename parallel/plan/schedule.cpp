#include "parallel/plan/schedule.h"

#include <algorithm>

#include "support/error.h"

namespace braid::parallel {
namespace {

struct Turn {
  int micro_batch;
  int round;
};

// Micro-batches go in waves, each of which completes all its rounds before the next starts. A wave has at
// least one for each stage, so that its first is back from the last stage by the time its last has left the
// first.
std::vector<Turn> turns_in_waves(int micro_batches, int waves, int rounds) {
  std::vector<Turn> turns;
  for (int index = 0; index < waves; ++index) {
    const Range wave = split(micro_batches, {index, waves});
    for (int round = 0; round < rounds; ++round) {
      for (auto micro_batch = static_cast<int>(wave.begin); micro_batch < wave.end; ++micro_batch) {
        turns.push_back({micro_batch, round});
      }
    }
  }
  return turns;
}

bool is_idle(const Tick& tick) {
  return std::ranges::none_of(tick, [](const auto& pass) { return pass.has_value(); });
}

// How many passes have run.
struct PassCounts {
  int forward = 0;
  int backward = 0;
};

}  // namespace

std::vector<Tick> schedule(const Plan& plan, int micro_batches, Purpose purpose) {
  const bool training = purpose == Purpose::train;
  const int stages = plan.pipeline;
  const int rounds = plan.rounds();
  const int last_chunk = stages * rounds - 1;
  const int waves = std::max(1, micro_batches / stages);
  const std::vector<Turn> turns = turns_in_waves(micro_batches, waves, rounds);
  std::vector<PassCounts> by_stage(stages);
  std::vector<PassCounts> by_chunk(last_chunk + 1);

  // A stage runs only so far ahead as keeps the later ones busy, which bounds its memory.
  const auto most_in_flight = [&](int stage) {
    const int64_t later = stages - 1 - stage;
    return 1 + (rounds == 1 ? later : 2 * later + (rounds - 1) * ceil_div(micro_batches, waves));
  };
  const auto next_pass = [&](int stage) -> std::optional<Pass> {
    const auto [forwards, backwards] = by_stage[stage];
    if (forwards < std::ssize(turns) && (!training || forwards - backwards < most_in_flight(stage))) {
      const auto [micro_batch, round] = turns[forwards];
      const int chunk = round * stages + stage;
      if (chunk == 0 || by_chunk[chunk - 1].forward > micro_batch) {
        return Pass{micro_batch, chunk, false};
      }
    } else if (training && backwards < forwards) {
      const auto [micro_batch, round] = turns[backwards];
      const int chunk = (rounds - 1 - round) * stages + stage;
      if (chunk == last_chunk || by_chunk[chunk + 1].backward > micro_batch) {
        return Pass{micro_batch, chunk, true};
      }
    }
    return std::nullopt;
  };

  // Interleaved stages form a ring, so none can run behind its neighbour, and a tick lasts as long as its
  // longest pass. Their ticks therefore go forward and backward in turn.
  std::vector<Tick> ticks;
  for (bool backward = false;; backward = !backward) {
    Tick tick(stages);
    for (int stage = 0; stage < stages; ++stage) {
      tick[stage] = next_pass(stage);
    }
    if (is_idle(tick)) {
      break;
    }
    for (std::optional<Pass>& pass : tick) {
      if (rounds > 1 && pass && pass->backward != backward) {
        pass.reset();
      }
    }
    if (is_idle(tick)) {
      continue;
    }
    for (int stage = 0; stage < stages; ++stage) {
      const std::optional<Pass>& pass = tick[stage];
      if (!pass) {
        continue;
      }
      for (PassCounts* counts : {&by_stage[stage], &by_chunk[pass->chunk]}) {
        if (pass->backward) {
          ++counts->backward;
        } else {
          ++counts->forward;
        }
      }
    }
    ticks.push_back(std::move(tick));
  }
  for (const PassCounts& counts : by_stage) {
    if ((training ? counts.backward : counts.forward) < std::ssize(turns)) {
      throw failure("the schedule of {} stalls, which is a fault in Braid", to_string(plan));
    }
  }
  return ticks;
}

}  // namespace braid::parallel
