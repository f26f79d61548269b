// Partitions a model's blocks into pipeline stages.
#pragma once

#include <functional>
#include <vector>

#include "support/range.h"

namespace braid::planner {

struct Cuts {
  std::vector<int> counts;  ///< Of blocks, by stage.
  double highest_cost = 0;
};

/// Cuts blocks into `stages` runs, none empty, so that the highest cost is as low as possible, to a
/// thousandth. A run's cost is not negative, and must not fall as it grows. If all cuts cost infinity, there
/// are no counts.
///
/// Later stages are filled first: in a pipeline the early ones hold the most activations.
Cuts balanced_cuts(int blocks, int stages, const std::function<double(int stage, Range run)>& cost);

/// Every way to cut them, or nothing if there are more than `most`.
std::vector<std::vector<int>> all_cuts(int blocks, int stages, int most);

}  // namespace braid::planner
