#include "planner/search/degrees_queue.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>

namespace braid::planner {
namespace {

// Degrees under which nothing fits delay their region by this factor.
constexpr double infeasible_region_delay = 1.2;

int magnitude_of(int count) { return static_cast<int>(std::bit_width(static_cast<unsigned>(count - 1))); }

SearchHistory::Region region_of(const parallel::Plan& plan) {
  return {plan.tensor, plan.tensor_of(0), plan.tensor_of(plan.pipeline - 1), magnitude_of(plan.pipeline),
          magnitude_of(plan.ranks())};
}

}  // namespace

DegreesQueue::DegreesQueue(const Problem& problem) : goal_(problem.goal) {
  SearchHistory& history = *problem.history;
  const std::vector<LowerBound> bounds = sorted_lower_bounds(problem);
  for (const LowerBound& bound : bounds | std::views::reverse) {
    if (std::ranges::count(history.best_degrees, bound.degrees) > 0) {
      proven_.push_back(bound.degrees);
      continue;
    }
    const SearchHistory::Region key = region_of(bound.degrees->plan);
    Region& region = regions_[key];
    region.bounds.push_back(bound);
    region.underestimate = &history.underestimates.try_emplace(key, 1).first->second;
  }
}

std::optional<double> DegreesQueue::next_score(const std::function<bool(const LowerBound&)>& is_worthwhile) {
  std::optional<double> best;
  for (Region& region : regions_ | std::views::values) {
    while (!region.bounds.empty() && !is_worthwhile(region.bounds.back())) {
      region.bounds.pop_back();
    }
    if (region.bounds.empty()) {
      continue;
    }
    const LowerBound& bound = region.bounds.back();
    if (const double score = goal_.score(bound.seconds * *region.underestimate, bound.price_per_hour);
        !best || score < *best) {
      best = score;
      next_ = &region;
    }
  }
  return best;
}

void DegreesQueue::take_next(const std::function<double(const SearchSpace::Degrees&)>& expand) {
  const LowerBound bound = next_->bounds.back();
  next_->bounds.pop_back();
  const double seconds = expand(*bound.degrees);
  double& underestimate = *next_->underestimate;
  underestimate =
      std::isinf(seconds) ? underestimate * infeasible_region_delay : std::max(1.0, seconds / bound.seconds);
}

}  // namespace braid::planner
