#include "planner/network_survey.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "support/random.h"
#include "support/units.h"

namespace braid::planner {
namespace {

// With up to one more node than this, the first rounds time every pair.
constexpr int mixing_rounds = 5;
constexpr int most_rounds = 24;

// Links are compared by their time for a message of this size. One that takes this many times as long is
// slow.
constexpr double typical_bytes = 4 * mebibyte;
constexpr double slow_factor = 3;

constexpr size_t most_names_shown = 4;

double message_seconds(const LinkSpeed& link) { return link.latency + typical_bytes / link.bytes_per_second; }

// A round of a round-robin tournament, among the nodes in a shuffled order.
std::vector<NetworkSurvey::Pair> tournament_round(int nodes, int round) {
  std::vector<int> order(round_up(nodes, 2));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [](int node) { return RandomKey(node).with("survey").bits(); });
  std::rotate(order.begin() + 1, order.begin() + 1 + round, order.end());
  std::vector<NetworkSurvey::Pair> pairs;
  for (size_t index = 0; index < order.size() / 2; ++index) {
    const NetworkSurvey::Pair pair = std::minmax(order[index], order[order.size() - 1 - index]);
    if (pair.second < nodes) {
      pairs.push_back(pair);
    }
  }
  return pairs;
}

}  // namespace

// A slow node slows its partners too, so a node's link is the best that it has shown.
std::vector<LinkSpeed> NetworkSurvey::best_links() const {
  std::vector<LinkSpeed> best(nodes_, {.bytes_per_second = 0});
  for (const auto& [pair, link, round] : measurements_) {
    for (const int node : {pair.first, pair.second}) {
      if (best[node].bytes_per_second == 0 || message_seconds(link) < message_seconds(best[node])) {
        best[node] = link;
      }
    }
  }
  return best;
}

// By node, the lowest node that it reaches over links which are slow for neither end.
std::vector<int> NetworkSurvey::groups() const {
  const std::vector<LinkSpeed> best = best_links();
  std::vector<int> groups(nodes_);
  std::iota(groups.begin(), groups.end(), 0);
  for (const auto& [pair, link, round] : measurements_) {
    const auto [kept, joined] = std::minmax({groups[pair.first], groups[pair.second]});
    if (kept != joined &&
        message_seconds(link) <
            slow_factor * std::min(message_seconds(best[pair.first]), message_seconds(best[pair.second]))) {
      std::ranges::replace(groups, joined, kept);
    }
  }
  return groups;
}

std::vector<NetworkSurvey::Pair> NetworkSurvey::next_round() const {
  if (rounds_ < std::min<int64_t>(mixing_rounds, round_up(nodes_, 2) - 1)) {
    return tournament_round(nodes_, rounds_);
  }
  // Nodes that have met only slow partners may be joined by chance, so each looks further by itself.
  std::vector<int> group_of = groups();
  const std::vector<LinkSpeed> best = best_links();
  const double fastest = message_seconds(std::ranges::min(best, {}, message_seconds));
  for (int node = 0; node < nodes_; ++node) {
    if (message_seconds(best[node]) >= slow_factor * fastest) {
      group_of[node] = node;
    }
  }
  std::set<Pair> met;
  for (const Measurement& each : measurements_) {
    met.insert(std::minmax(group_of[each.nodes.first], group_of[each.nodes.second]));
  }
  std::set<int> waiting(group_of.begin(), group_of.end());
  std::vector<Pair> pairs;
  while (!waiting.empty() && rounds_ < most_rounds) {
    const int first = waiting.extract(waiting.begin()).value();
    const auto second =
        std::ranges::find_if(waiting, [&](int other) { return !met.contains({first, other}); });
    if (second != waiting.end()) {
      pairs.emplace_back(first, waiting.extract(second).value());
    }
  }
  return pairs;
}

void NetworkSurvey::record_round(const std::vector<Pair>& pairs, const std::vector<LinkSpeed>& links) {
  for (size_t index = 0; index < pairs.size(); ++index) {
    measurements_.push_back({.nodes = pairs[index], .link = links[index], .round = rounds_});
  }
  ++rounds_;
}

// By node, its zone, or -1. A group is a zone if every link that leaves it is slow against those of its own
// nodes. Nodes that merely have slow adapters are as slow among themselves.
std::vector<int> NetworkSurvey::zones() const {
  const std::vector<int> group_of = groups();
  std::map<int, double> inside;  // These two are the least seconds, by group.
  std::map<int, double> outside;
  for (const auto& [pair, link, round] : measurements_) {
    std::map<int, double>& side = group_of[pair.first] == group_of[pair.second] ? inside : outside;
    for (const int node : {pair.first, pair.second}) {
      double& least = side.try_emplace(group_of[node], message_seconds(link)).first->second;
      least = std::min(least, message_seconds(link));
    }
  }
  std::vector<int> zone_of(nodes_, -1);
  int count = 0;
  for (const auto& [group, seconds] : inside) {
    if (outside[group] >= slow_factor * seconds) {
      for (int node = 0; node < nodes_; ++node) {
        zone_of[node] = group_of[node] == group ? count : zone_of[node];
      }
      ++count;
    }
  }
  return zone_of;
}

// Pairs that crossed it in one round shared it, so their rates add up. Zones that have not met get the
// slowest link of all.
ZoneLink NetworkSurvey::link_between(const std::vector<int>& zones, int first, int second) const {
  std::map<int, LinkSpeed> by_round;
  for (const auto& [pair, link, round] : measurements_) {
    if (std::minmax(zones[pair.first], zones[pair.second]) == std::minmax(first, second)) {
      by_round.try_emplace(round, LinkSpeed{link.latency, 0}).first->second.bytes_per_second +=
          link.bytes_per_second;
    }
  }
  if (by_round.empty()) {
    return {std::ranges::max(measurements_, {}, [](const Measurement& each) {
              return message_seconds(each.link);
            }).link};
  }
  return {std::ranges::min(by_round | std::views::values, {}, message_seconds)};
}

void NetworkSurvey::apply_to(Profile& profile) const {
  const std::vector<LinkSpeed> best = best_links();
  const std::vector<int> zone_of = zones();
  const int count = std::ranges::max(zone_of) + 1;
  for (int node = 0; node < nodes_; ++node) {
    profile.nodes[node].network = best[node];
    // A node that is in no zone is slow on all sides, which its own link says.
    profile.nodes[node].zone = count > 1 ? std::max(0, zone_of[node]) : 0;
  }
  profile.zone_links.assign(count > 1 ? count : 0, std::vector<ZoneLink>(count));
  for (int first = 0; first < count; ++first) {
    for (int second = 0; second < first; ++second) {
      profile.zone_links[first][second] = profile.zone_links[second][first] =
          link_between(zone_of, first, second);
    }
  }
}

std::string zones_text(const Profile& profile) {
  std::vector<std::string> zones;
  for (int zone = 0; zone < std::ssize(profile.zone_links); ++zone) {
    std::vector<std::string> names;
    for (const NodeProfile& node : profile.nodes) {
      if (node.zone == zone) {
        names.push_back(node.name);
      }
    }
    if (names.size() > most_names_shown) {
      names[most_names_shown - 1] = fmt::format("{} more", names.size() - most_names_shown + 1);
      names.resize(most_names_shown);
    }
    zones.push_back(fmt::format("({})", fmt::join(names, ", ")));
  }
  return fmt::to_string(fmt::join(zones, " and "));
}

}  // namespace braid::planner
