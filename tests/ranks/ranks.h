#pragma once

#include <functional>

#include "parallel/comm/communicator.h"

namespace braid {

/// Runs `body` on a group of so many ranks, at most eight. Under a launcher they are its first processes,
/// and otherwise they are threads.
void on_ranks(int ranks, const std::function<void(Communicator&)>& body);

bool ranks_are_processes();

}  // namespace braid
