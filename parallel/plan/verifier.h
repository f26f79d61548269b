// Proves that a compiled program is correct and cannot deadlock, without starting any process.
#pragma once

#include "parallel/plan/program.h"

namespace braid::parallel {

/// Checks `program` on a batch of `samples` samples, and throws an error that names the first fault. On each
/// stage, every block must run once on every micro-batch with its inputs and weights present, every gradient
/// must be summed once, and no buffer may be touched while in flight. It then calls `verify_transfers`.
void verify_program(const Layout& layout, const Program& program, int64_t samples);

/// Checks that all ranks' transfers match and cannot deadlock under NCCL's rules: no tags, no buffering, and
/// one queue on each rank for all of its groups.
void verify_transfers(const Layout& layout, const Program& program, int64_t samples);

}  // namespace braid::parallel
