#pragma once

#include <functional>

#include "long_run.h"
#include "parallel/comm/communicator.h"

namespace braid {

/// What the program that runs the suite can offer it.
struct SuiteSetting {
  int most_ranks = 8;
  int plans_to_try = is_long_run() ? 11 : 2;  ///< On each number of ranks.
  int first_seed = 0;
  bool ranks_have_own_allocators = false;
  bool has_bf16 = true;
  bool repeats_every_bit = true;  ///< Real GPUs sum embeddings' and attention's gradients in any order.
  /// A real GPU's allocator works in such large pieces that its tests must be larger.
  int64_t memory_scale = 1;
};

const SuiteSetting& setting();

/// Runs `body` on a group of that many ranks, or skips the test if there are too few. Under a launcher they
/// are its first processes, and otherwise they are threads.
void on_ranks(int ranks, const std::function<void(parallel::Communicator&)>& body);

}  // namespace braid
