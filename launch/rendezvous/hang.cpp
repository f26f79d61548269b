#include "launch/rendezvous/hang.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/rank_names.h"

namespace braid {

std::string describe_hang(const std::map<std::string, std::vector<StallLocation>>& by_node) {
  constexpr size_t most_lines = 32;
  std::map<int, std::string> lines;
  std::map<std::string, std::vector<int>> by_activity;
  std::vector<int> awaited;  // Those that do not wait themselves.
  for (const auto& [name, places] : by_node) {
    const std::string node = display_name(name);
    for (const StallLocation& place : places) {
      const std::string state = place.activity + (place.is_waiting ? ", waiting" : "");
      by_activity[state].push_back(place.rank);
      lines[place.rank] =
          fmt::format("\n    rank {} on {}: {}{}", place.rank, node, state,
                      place.is_waiting && !place.awaited.empty() ? " for " + name_ranks(place.awaited) : "");
      if (!place.is_waiting) {
        awaited.push_back(place.rank);
      }
    }
  }
  if (lines.empty()) {
    return "";
  }
  std::string text = awaited.empty() ? "\n  Every rank that has halted is waiting for another:"
                     : awaited.size() < lines.size() ? "\n  The others wait for " + name_ranks(awaited) + ":"
                                                     : "\n  No rank is waiting for another:";
  if (lines.size() <= most_lines) {
    for (const auto& [rank, line] : lines) {
      text += line;
    }
  } else {
    for (const auto& [state, ranks] : by_activity) {
      text += fmt::format("\n    {}: {}", name_ranks(ranks), state);
    }
  }
  return text;
}

}  // namespace braid
