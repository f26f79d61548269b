#pragma once

#include "parallel/plan/program.h"

namespace braid {

/// Proves, with no processes, that `program` runs a batch of `samples` samples correctly. Throws an error
/// that names the first fault.
void verify_program(const Layout& layout, const Program& program, int64_t samples);

/// The half of the proof that concerns one stage: every block runs once on every micro-batch with its
/// inputs and weights at hand, every gradient is summed once, and no buffer is touched while in flight.
void verify_dataflow(const Layout& layout, const Program& program, int stage);

/// The half that concerns all ranks: transfers match and cannot deadlock under NCCL's rules, which are no
/// tags, no buffering, and one queue on each rank for all of its groups.
void verify_transfers(const Layout& layout, const Program& program, int64_t samples);

}  // namespace braid
