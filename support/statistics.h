// Summary statistics of measurements.
#pragma once

#include <algorithm>
#include <vector>

namespace braid {

/// There must be at least one.
inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

}  // namespace braid
