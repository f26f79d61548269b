// Pipeline schedules: the order of each stage's forward and backward passes.
#pragma once

#include <optional>
#include <vector>

#include "parallel/plan/program.h"

namespace braid::parallel {

/// One micro-batch going through one of the plan's chunks, in one direction.
struct Pass {
  int micro_batch = 0;
  int chunk = 0;
  bool backward = false;
};

/// What each stage does in one tick of a clock on which every pass takes a tick.
using Tick = std::vector<std::optional<Pass>>;

/// The 1F1B order, interleaved if the plan has several rounds, with each pass on a tick after the one that
/// produces its input. The ticks are not times: they give all transfers between stages one global order.
std::vector<Tick> schedule(const Plan& plan, int micro_batches, Purpose purpose);

}  // namespace braid::parallel
