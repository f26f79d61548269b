// Ranks as threads of one process, for tests and `braid verify`.
#pragma once

#include <functional>

#include "parallel/comm/communicator.h"

namespace braid::parallel {

/// Runs `body` on `ranks` threads of this process, each as one rank of a group. If a rank throws, the
/// others are woken, and once all have stopped the first cause is thrown from here.
void run_in_process(int ranks, const std::function<void(Communicator&)>& body);

/// A group of this rank alone.
std::unique_ptr<Communicator> single_rank_group();

}  // namespace braid::parallel
