// `braid netbench --pairs`: times each link separately, to find a slow or faulty one.
#pragma once

#include "cli/netbench/collective_benchmark.h"
#include "runtime/engine/placement.h"

namespace braid::cli {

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

  std::vector<std::string> ends;  ///< The endpoints: the nodes, or the ranks if there is one node.
  std::vector<PairRoute> routes;
};

/// Collective. Disjoint pairs are timed concurrently, so N endpoints take N rounds.
PairResults benchmark_pairs(CollectiveBenchmark::Config config, PairResults::Rounds rounds,
                            const runtime::DeviceAssignment& placement);

/// The table of results, followed by the slow links (below half the best rate) and the nodes whose links are
/// all slow.
std::string to_string(const PairResults& results);

}  // namespace braid::cli
