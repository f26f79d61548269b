// The order in which a search takes up the sets of parallel degrees.
#pragma once

#include "planner/search/lower_bounds.h"

namespace braid::planner {

/// On a large cluster thousands of lower bounds are nearly equal. So degrees are grouped into *regions*,
/// whose bounds leave out about the same, and what a region's first degrees turn out to take decides how soon
/// its others come. The problem must outlive it.
class DegreesQueue {
 public:
  explicit DegreesQueue(const Problem& problem);

  /// Those that did best in earlier searches. They are not in the queue.
  const std::vector<const SearchSpace::Degrees*>& proven() const { return proven_; }

  /// Drops degrees that are not `worthwhile`, and returns the likely score of the most promising that are
  /// left.
  std::optional<double> next_score(const std::function<bool(const LowerBound&)>& is_worthwhile);
  /// Removes those degrees, and passes them to `expand`, which returns the least time that it estimates for
  /// them, or infinity if nothing fits.
  void take_next(const std::function<double(const SearchSpace::Degrees&)>& expand);

 private:
  struct Region {
    std::vector<LowerBound> bounds;   // The best is last.
    double* underestimate = nullptr;  // In the problem's history.
  };

  const Goal& goal_;
  std::vector<const SearchSpace::Degrees*> proven_;
  std::map<SearchHistory::Region, Region> regions_;
  Region* next_ = nullptr;
};

}  // namespace braid::planner
