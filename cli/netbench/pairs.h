// Every link on its own, to find the slow or the faulty one.
#pragma once

#include "cli/netbench/collective_benchmark.h"
#include "runtime/engine/placement.h"

namespace braid {

struct PairResults {
  /// One direction of a link.
  struct PairRoute {
    int from = 0;
    int to = 0;
    double bytes_per_second = 0;
    double latency_seconds = 0;
    int64_t wrong = 0;
  };

  struct Rounds {
    int checked = 0;
    int warmup = 0;
    int timed = 0;
  };

  std::vector<std::string> ends;  ///< The nodes, or on a single node its ranks.
  std::vector<PairRoute> routes;
};

/// Collective. Pairs that have no end in common are timed at once, so it takes as many turns as there are
/// ends.
PairResults benchmark_pairs(CollectiveBenchmark::Config config, PairResults::Rounds rounds,
                            const Placement& placement);

/// Its table, and what is to blame: a link with less than half the best one's rate, or an end that has only
/// such links.
std::string to_string(const PairResults& results);

}  // namespace braid
