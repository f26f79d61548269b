// Dividing attention's groups of heads among threads.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "support/range.h"

namespace braid::kernels::cpu {

/// A group of heads, or one part of its tiles.
struct AttentionTask {
  int group;
  Share part;
};

/// How many threads each group gets: its share rounded down, and then any that would be idle.
inline std::vector<int> attention_parts(const std::vector<int64_t>& costs, int threads) {
  const int64_t total = std::max<int64_t>(1, std::reduce(costs.begin(), costs.end()));
  std::vector<int> parts;
  int64_t idle = threads;
  for (const int64_t cost : costs) {
    parts.push_back(std::max(1, static_cast<int>(cost * threads / total)));
    idle -= cost > 0 ? parts.back() : 0;
  }
  // Where nothing has a cost, all stay idle.
  for (; idle > 0 && idle < threads; --idle) {
    size_t slowest = 0;
    for (size_t group = 1; group < costs.size(); ++group) {
      slowest = costs[group] * parts[slowest] > costs[slowest] * parts[group] ? group : slowest;
    }
    ++parts[slowest];
  }
  return parts;
}

/// Each thread's tasks, given each group's cost. A group that is worth several threads gets them: they are
/// consecutive, and it is the last task of each. The other groups go whole and in order to the first threads.
inline std::vector<std::vector<AttentionTask>> attention_tasks(const std::vector<int64_t>& costs,
                                                               int threads) {
  const std::vector<int> parts = attention_parts(costs, threads);
  int64_t whole_cost = 0;
  int free_threads = threads;
  for (int group = 0; group < std::ssize(costs); ++group) {
    if (parts[group] > 1) {
      free_threads -= parts[group];
    } else {
      whole_cost += costs[group];
    }
  }

  std::vector<std::vector<AttentionTask>> tasks(threads);
  int64_t before = 0;
  for (int group = 0; group < std::ssize(costs); ++group) {
    if (parts[group] == 1) {
      tasks[(before + costs[group] / 2) * free_threads / (whole_cost + 1)].push_back({group, {}});
      before += costs[group];
    }
  }
  for (int group = 0, next = free_threads; group < std::ssize(costs); ++group) {
    for (int part = 0; parts[group] > 1 && part < parts[group]; ++part) {
      tasks[next++].push_back({group, {part, parts[group]}});
    }
  }
  std::erase_if(tasks, [](const auto& own) { return own.empty(); });
  return tasks;
}

}  // namespace braid::kernels::cpu
