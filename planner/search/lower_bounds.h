// Bounds that let the search skip degrees without pricing any of their plans.
#pragma once

#include "planner/search/search.h"
#include "planner/search/search_space.h"

namespace braid::planner {

/// The best that some degrees could do, on the fastest and cheapest of the devices and the best of the links.
struct LowerBound {
  const SearchSpace::Degrees* degrees = nullptr;
  double seconds = 0;
  double price_per_hour = 0;
  double score = 0;
};

/// Best first, without the degrees under which no plan could fit in memory.
std::vector<LowerBound> sorted_lower_bounds(const Problem& problem);

}  // namespace braid::planner
