// Dividing attention's groups of heads among threads.
#pragma once

#include <numeric>
#include <vector>

#include "support/range.h"

namespace braid::kernels::cpu {

/// A group of heads, or one part of its tiles.
struct AttentionTask {
  int group;
  Share part;
};

/// Each thread's tasks, given each group's cost. A group that is worth several threads gets them: they are
/// consecutive, and it is the last task of each. The other groups go whole and in order to the first threads.
inline std::vector<std::vector<AttentionTask>> attention_tasks(const std::vector<int64_t>& costs,
                                                               int threads) {
  const int64_t total = std::max<int64_t>(1, std::reduce(costs.begin(), costs.end()));
  const auto parts_of = [&](int64_t cost) { return std::max(1, static_cast<int>(cost * threads / total)); };
  int64_t whole_cost = 0;
  int free_threads = threads;
  for (const int64_t cost : costs) {
    if (parts_of(cost) > 1) {
      free_threads -= parts_of(cost);
    } else {
      whole_cost += cost;
    }
  }

  std::vector<std::vector<AttentionTask>> tasks(threads);
  int64_t before = 0;
  for (int group = 0; group < std::ssize(costs); ++group) {
    if (parts_of(costs[group]) == 1) {
      tasks[(before + costs[group] / 2) * free_threads / (whole_cost + 1)].push_back({group, {}});
      before += costs[group];
    }
  }
  for (int group = 0, next = free_threads; group < std::ssize(costs); ++group) {
    const int parts = parts_of(costs[group]);
    for (int part = 0; parts > 1 && part < parts; ++part) {
      tasks[next++].push_back({group, {part, parts}});
    }
  }
  std::erase_if(tasks, [](const auto& own) { return own.empty(); });
  return tasks;
}

}  // namespace braid::kernels::cpu
