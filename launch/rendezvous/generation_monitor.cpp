#include "launch/rendezvous/generation_monitor.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/rank_names.h"
#include "support/units.h"

namespace braid {
namespace {

using Kind = Outcome::Kind;

// How long an outcome waits for a better explanation. A dying node's workers may go a moment before its
// agent, and a node that is cut off is only missed after a heartbeat's time.
double patience_for(Kind kind, const Rules& rules, int nodes) {
  if (kind == Kind::consequence) {
    return rules.heartbeat_seconds + 1;
  }
  if (kind == Kind::stopped) {
    return 1;
  }
  return kind == Kind::failure && nodes > 1 ? 0.2 : 0;
}

}  // namespace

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

GenerationMonitor::GenerationMonitor(const Members& members, double now) : start_time_(now) {
  for (const Member* member : members) {
    seats_[member->report.node.id].ranks = member->report.standby.value_or(Standby()).addresses.size();
  }
}

bool GenerationMonitor::has_begun() const {
  return std::ranges::all_of(seats_, [](const auto& entry) { return entry.second.has_begun; });
}

void GenerationMonitor::hear(const Report& report, double now) {
  Seat& seat = seats_.at(report.node.id);
  seat.has_begun = report.has_begun;
  seat.is_still = report.is_still;
  held_up_[report.node.name] = report.held_up;
  for (; seat.ended < report.outcomes.size(); ++seat.ended) {
    const Outcome& outcome = report.outcomes[seat.ended];
    is_any_done_ |= outcome.kind == Kind::done;
    if (outcome.kind != Kind::done && !first_end_) {
      first_end_ = now;
    }
    if (outcome.kind > best_.outcome.kind ||
        (outcome.kind == best_.outcome.kind && best_.outcome.message.empty())) {
      best_ = {outcome, outcome.kind == Kind::failure && !outcome.is_agreed ? report.node.name : ""};
      if (outcome.is_hang) {
        best_.outcome.message += describe_hang(held_up_);
      }
    }
  }
}

void GenerationMonitor::lose(const std::string& id, const std::string& how) {
  const auto seat = seats_.find(id);
  if (seat == seats_.end()) {
    return;
  }
  seat->second.is_lost = true;
  if (loss_.empty() && seat->second.ended < seat->second.ranks) {
    loss_ = how;
  }
  if (loss_.empty() && best_.outcome.kind == Kind::failure) {
    loss_ = how;
  }
}

std::optional<GenerationMonitor::Verdict> GenerationMonitor::judge(const Rules& rules, double now) const {
  const auto all = [&](auto test) {
    return std::ranges::all_of(seats_, [&](const auto& entry) { return test(entry.second); });
  };
  const bool have_all_ended = all([](const Seat& seat) { return seat.is_lost || seat.ended >= seat.ranks; });
  const Kind kind = best_.outcome.kind;
  // No rank is done before all have finished their work.
  if (is_any_done_ && kind <= Kind::consequence) {
    return have_all_ended || !loss_.empty() ? std::optional(Verdict()) : std::nullopt;
  }
  if (!loss_.empty()) {
    return Verdict{.outcome = {Kind::failure, 1, loss_}, .is_loss = true};
  }
  if (have_all_ended && kind == Kind::stopped) {
    return best_;
  }
  if (first_end_ && now >= *first_end_ + patience_for(kind, rules, size())) {
    return best_;
  }
  if (!all([](const Seat& seat) { return seat.is_still; })) {
    return std::nullopt;
  }
  return Verdict{
      {Kind::failure, 1,
       fmt::format("no rank has made any progress for {}. The network between the ranks may be down; if "
                   "one piece of work can take so long, raise --stuck-timeout{}",
                   format_clock(stillness_factor * rules.stuck_seconds), describe_hang(held_up_))}};
}

}  // namespace braid
