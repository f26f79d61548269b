// Checks that a plan fits in memory before the job trains on it.
#pragma once

#include "parallel/train_state.h"
#include "runtime/autotune/autotune_config.h"

namespace braid::runtime {

/// Whether this rank can reach the peak of a step under `layout` without running out of memory.
///
/// Running out in a real step would leave the other ranks waiting in a transfer. A dry run runs the same
/// program with all transfers skipped, so it involves no other rank. It leaves the values of `state` as they
/// were; given none, it makes one of the same size.
bool memory_dry_run(const Model& model, const AutotuneConfig& config, const parallel::Layout& layout,
                    int rank, parallel::TrainState* state);

}  // namespace braid::runtime
