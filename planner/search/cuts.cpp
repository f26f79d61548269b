#include "planner/search/cuts.h"

#include <cmath>
#include <limits>

namespace braid::planner {
namespace {

// The bisection stops once its bounds are within a thousandth of each other.
constexpr double close_enough = 0.999;

constexpr double infinity = std::numeric_limits<double>::infinity();

// Gives each stage, from the last, as many blocks as `bound` allows. If they do not all find a place, there
// are no counts, and `highest_cost` is the least bound at which any stage would take more.
Cuts fill(int blocks, int stages, const std::function<double(int, Range)>& cost, double bound) {
  Cuts cuts{std::vector<int>(stages), 0};
  double next_bound = infinity;
  for (int stage = stages - 1, end = blocks; stage >= 0; end -= cuts.counts[stage--]) {
    int fits = stage == 0 ? end - 1 : 0;
    double price = 0;
    for (int fails = end - stage + 1; fails - fits > 1;) {
      const int count = (fits + fails) / 2;
      const double asked = cost(stage, {end - count, end});
      if (asked <= bound) {
        fits = count;
        price = asked;
      } else {
        fails = count;
        next_bound = std::min(next_bound, asked);
      }
    }
    if (fits == 0 || (stage == 0 && fits < end)) {
      return {{}, next_bound};
    }
    cuts.counts[stage] = fits;
    cuts.highest_cost = std::max(cuts.highest_cost, price);
  }
  return cuts;
}

void extend(std::vector<std::vector<int>>& all, std::vector<int>& counts, int blocks, int stages) {
  for (int count = stages == 1 ? blocks : 1; count <= blocks - stages + 1; ++count) {
    counts.push_back(count);
    if (stages == 1) {
      all.push_back(counts);
    } else {
      extend(all, counts, blocks - count, stages - 1);
    }
    counts.pop_back();
  }
}

}  // namespace

Cuts balanced_cuts(int blocks, int stages, const std::function<double(int, Range)>& cost) {
  Cuts best = fill(blocks, stages, cost, std::numeric_limits<double>::max());
  if (best.counts.empty()) {
    return {{}, infinity};
  }
  for (double least = 0; least < close_enough * best.highest_cost;) {
    Cuts tried = fill(blocks, stages, cost, (least + best.highest_cost) / 2);
    if (tried.counts.empty()) {
      least = tried.highest_cost;
    } else {
      best = std::move(tried);
    }
  }
  return best;
}

std::vector<std::vector<int>> all_cuts(int blocks, int stages, int most) {
  double ways = 1;
  for (int cut = 1; cut < stages; ++cut) {
    ways = ways * (blocks - cut) / cut;
  }
  std::vector<std::vector<int>> all;
  std::vector<int> counts;
  if (std::round(ways) <= most) {
    extend(all, counts, blocks, stages);
  }
  return all;
}

}  // namespace braid::planner
