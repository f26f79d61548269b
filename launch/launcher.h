#pragma once

#include <string>
#include <vector>

namespace braid {

/// Runs `ranks` copies of this program on this machine with `arguments`, and introduces them to each other.
/// If one fails, it stops the rest and throws the first cause. No worker outlives it. A signal to stop is
/// passed on to all. Returns the exit status, if a worker has already said why it is not 0.
int launch_locally(int ranks, const std::vector<std::string>& arguments);

}  // namespace braid
