#include "launch/rendezvous/generation_monitor.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/rank_names.h"
#include "support/units.h"

namespace braid::launch {
namespace {

using Kind = WorkerOutcome::Kind;

// When workers end in different ways, the outcome with the highest precedence is reported as the cause.
int cause_precedence(Kind kind) {
  switch (kind) {
    case Kind::done:
      return 0;
    case Kind::peer_failure:
      return 1;
    case Kind::stopped:
      return 2;
    case Kind::failure:
      return 3;
    case Kind::needs_more_nodes:
      return 4;
    case Kind::fatal:
      return 5;
  }
  return 0;
}

// How long to wait for a better explanation of an outcome. A dying node's workers may exit a moment before
// its agent, and a partitioned node is noticed only after the heartbeat timeout.
double grace_seconds_for(Kind kind, const LaunchPolicy& policy, int nodes) {
  if (kind == Kind::peer_failure) {
    return policy.heartbeat_seconds + 1;
  }
  if (kind == Kind::stopped) {
    return 1;
  }
  return kind == Kind::failure && nodes > 1 ? 0.2 : 0;
}

}  // namespace

std::string describe_hang(const std::map<std::string, std::vector<StallLocation>>& by_node) {
  constexpr size_t max_lines = 32;
  std::map<int, std::string> lines;
  std::map<std::string, std::vector<int>> by_activity;
  std::vector<int> awaited;  // The ranks that are not waiting themselves.
  for (const auto& [name, locations] : by_node) {
    const std::string node = display_name(name);
    for (const StallLocation& location : locations) {
      const std::string state = location.activity + (location.is_waiting ? ", waiting" : "");
      by_activity[state].push_back(location.rank);
      lines[location.rank] = fmt::format(
          "\n    rank {} on {}: {}{}", location.rank, node, state,
          location.is_waiting && !location.awaited.empty() ? " for " + name_ranks(location.awaited) : "");
      if (!location.is_waiting) {
        awaited.push_back(location.rank);
      }
    }
  }
  if (lines.empty()) {
    return "";
  }
  std::string text = awaited.empty() ? "\n  Every rank that has halted is waiting for another:"
                     : awaited.size() < lines.size() ? "\n  The others wait for " + name_ranks(awaited) + ":"
                                                     : "\n  No rank is waiting for another:";
  if (lines.size() <= max_lines) {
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
    nodes_[member->report.node.id].ranks = member->report.standby.value_or(StandbyWorkers()).addresses.size();
  }
}

bool GenerationMonitor::has_begun() const {
  return std::ranges::all_of(nodes_, [](const auto& entry) { return entry.second.has_begun; });
}

void GenerationMonitor::on_report(const AgentReport& report, double now) {
  NodeProgress& node = nodes_.at(report.node.id);
  node.has_begun = report.has_begun;
  node.is_stalled = report.is_stalled;
  stall_locations_[report.node.name] = report.stall_locations;
  for (; node.ended < report.outcomes.size(); ++node.ended) {
    const WorkerOutcome& outcome = report.outcomes[node.ended];
    is_any_done_ |= outcome.kind == Kind::done;
    if (outcome.kind != Kind::done && !first_end_) {
      first_end_ = now;
    }
    if (cause_precedence(outcome.kind) > cause_precedence(best_.outcome.kind) ||
        (outcome.kind == best_.outcome.kind && best_.outcome.message.empty())) {
      best_ = {outcome, outcome.kind == Kind::failure && !outcome.is_agreed ? report.node.name : ""};
      if (outcome.is_hang) {
        best_.outcome.message += describe_hang(stall_locations_);
      }
    }
  }
}

void GenerationMonitor::on_node_lost(const std::string& id, const std::string& how) {
  const auto node = nodes_.find(id);
  if (node == nodes_.end()) {
    return;
  }
  node->second.is_lost = true;
  if (loss_.empty() && node->second.ended < node->second.ranks) {
    loss_ = how;
  }
  if (loss_.empty() && best_.outcome.kind == Kind::failure) {
    loss_ = how;
  }
}

std::optional<GenerationMonitor::EndCause> GenerationMonitor::end_cause(const LaunchPolicy& policy,
                                                                        double now) const {
  const auto all = [&](auto test) {
    return std::ranges::all_of(nodes_, [&](const auto& entry) { return test(entry.second); });
  };
  const bool have_all_ended =
      all([](const NodeProgress& node) { return node.is_lost || node.ended >= node.ranks; });
  const Kind kind = best_.outcome.kind;
  // No rank is done before all have finished their work, so later peer failures do not matter.
  if (is_any_done_ && (kind == Kind::done || kind == Kind::peer_failure)) {
    return have_all_ended || !loss_.empty() ? std::optional(EndCause()) : std::nullopt;
  }
  if (!loss_.empty()) {
    return EndCause{.outcome = {.kind = Kind::failure, .status = 1, .message = loss_}, .is_loss = true};
  }
  if (have_all_ended && kind == Kind::stopped) {
    return best_;
  }
  if (first_end_ && now >= *first_end_ + grace_seconds_for(kind, policy, size())) {
    return best_;
  }
  if (!all([](const NodeProgress& node) { return node.is_stalled; })) {
    return std::nullopt;
  }
  return EndCause{
      .outcome = {
          .kind = Kind::failure,
          .status = 1,
          .message = fmt::format(
              "no rank has made any progress for {}. The network between the ranks may be down; if "
              "one piece of work can take so long, raise --stuck-timeout{}",
              format_clock(stall_timeout_factor * policy.stuck_seconds), describe_hang(stall_locations_))}};
}

}  // namespace braid::launch
