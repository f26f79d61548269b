#include "support/rank_names.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace braid {

std::string name_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) {
      ++last;
    }
    runs.push_back(
        last == first ? fmt::to_string(ranks[first])
                      : fmt::format("{} {} {}", ranks[first], last == first + 1 ? "and" : "to", ranks[last]));
  }
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

}  // namespace braid
