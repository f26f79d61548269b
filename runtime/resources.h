#pragma once

#include <string>
#include <vector>

#include "runtime/placement.h"

namespace braid {

/// What each rank has to work with. Where ranks differ it is the least, so that all plan alike.
struct Resources {
  std::vector<std::string> nodes;  ///< By rank.
  int threads = 1;
  int64_t memory_bytes = 0;  ///< On its device.
  Precision fastest_precision = Precision::fp32;
  int unbound_cores = 0;  ///< Those of this rank's machine that its launcher may use, but no rank may.
};

/// Divides each machine's cores and memory among its ranks, and sets this rank's number of threads.
/// Collective.
Resources claim_resources(const Placement& placement);

/// The threads that a rank allowed on the cores `mine` should run, given the cores that each of its
/// machine's ranks is allowed on, itself included. A core that several may use counts as a fraction.
int fair_threads(const std::vector<int>& mine, const std::vector<std::vector<int>>& everyone);

}  // namespace braid
