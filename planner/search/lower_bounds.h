#pragma once

#include "planner/search/search.h"

namespace braid {

/// The best that some degrees could do, on the fastest and cheapest of the devices and the best of the links.
struct LowerBound {
  Choices::Degrees degrees;
  double seconds = 0;
  double price_per_hour = 0;
  double score = 0;
};

/// Best first, without those that no choice of the rest could make fit.
std::vector<LowerBound> sorted_lower_bounds(const Problem& problem, const Choices& choices);

}  // namespace braid
