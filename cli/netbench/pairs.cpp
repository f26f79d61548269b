#include "cli/netbench/pairs.h"

#include <fmt/format.h>

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "support/machine.h"

namespace braid::cli {
namespace {

using PairRoute = PairResults::PairRoute;

// Both ranks of the pair call this.
PairRoute time_route(CollectiveBenchmark::Config config, PairResults::Rounds rounds,
                     const kernels::Device& device, parallel::Communicator& pair) {
  PairRoute route;
  CollectiveBenchmark large(config, device, pair);
  for (int check = 0; check < rounds.checked; ++check) {
    route.wrong += large.wrong(/*in_place=*/true);
  }
  large.seconds(/*in_place=*/true, rounds.warmup);
  route.bytes_per_second =
      static_cast<double>(large.bytes()) / large.seconds(/*in_place=*/true, rounds.timed);
  config.bytes = 8;
  route.latency_seconds = CollectiveBenchmark(config, device, pair).seconds(/*in_place=*/true, 20);
  return route;
}

std::string findings(const PairResults& results) {
  const std::vector<std::string>& ends = results.ends;
  const double best = std::ranges::max(results.routes, {}, &PairRoute::bytes_per_second).bytes_per_second;
  // For each slow link, keyed by its endpoints in order: its slower direction's fraction of the best rate.
  std::map<std::pair<int, int>, double> slow;
  std::string text;
  for (const PairRoute& route : results.routes) {
    if (route.wrong > 0) {
      text += fmt::format("# Faulty link: {} to {}\n", ends[route.from], ends[route.to]);
    }
    if (const double share = route.bytes_per_second / best; share < 0.5) {
      double& least = slow.emplace(std::minmax(route.from, route.to), share).first->second;
      least = std::min(least, share);
    }
  }
  std::vector<size_t> slow_links(ends.size());
  for (const auto& [link, share] : slow) {
    ++slow_links[link.first];
    ++slow_links[link.second];
  }
  const auto is_slow = [&](size_t end) { return ends.size() > 2 && slow_links[end] + 1 == ends.size(); };
  for (size_t end = 0; end < ends.size(); ++end) {
    if (is_slow(end)) {
      text += fmt::format("# Slow node: {}, on all its links\n", ends[end]);
    }
  }
  for (const auto& [link, share] : slow) {
    if (is_slow(link.first) || is_slow(link.second)) {
      continue;
    }
    text += fmt::format("# Slow link: between {} and {}, at {:.2g}% of the best rate\n", ends[link.first],
                        ends[link.second], 100 * share);
  }
  return slow.empty() ? text + "# Every link has at least half the best one's rate\n" : text;
}

}  // namespace

PairResults benchmark_pairs(CollectiveBenchmark::Config config, PairResults::Rounds rounds,
                            const runtime::DeviceAssignment& placement) {
  parallel::Communicator& world = *placement.world;
  const std::vector<std::string> nodes = gather_text(world, node_name());
  const bool is_one_node = std::ranges::count(nodes, nodes.front()) == world.size();
  PairResults results;
  std::vector<int> ranks;  // The rank that represents each endpoint.
  for (int rank = 0; rank < world.size(); ++rank) {
    const std::string end = is_one_node ? fmt::format("rank-{}", rank) : nodes[rank];
    if (std::ranges::count(results.ends, end) > 0) {
      continue;
    }
    results.ends.push_back(end);
    ranks.push_back(rank);
  }

  const auto ends = static_cast<int>(ranks.size());
  const auto mine = static_cast<int>(std::ranges::find(ranks, world.rank()) - ranks.begin());
  config.kind = BenchmarkKind::broadcast;
  for (int turn = 0; turn < ends; ++turn) {
    const auto partner_of = [&](int end) { return (turn - end + ends) % ends; };
    PairRoute outgoing;
    if (mine < ends && partner_of(mine) != mine) {
      const auto pair =
          world.subgroup({ranks[std::min(mine, partner_of(mine))], ranks[std::max(mine, partner_of(mine))]});
      for (config.root = 0; config.root < 2; ++config.root) {
        const PairRoute route = time_route(config, rounds, *placement.device, *pair);
        if (config.root == pair->rank()) {
          outgoing = route;
        }
      }
    }
    const auto all = gather_numbers(
        world, {outgoing.bytes_per_second, outgoing.latency_seconds, static_cast<double>(outgoing.wrong)});
    for (int end = 0; end < ends; ++end) {
      const std::vector<double>& theirs = all[ranks[end]];
      if (partner_of(end) == end) {
        continue;
      }
      results.routes.push_back({.from = end,
                                .to = partner_of(end),
                                .bytes_per_second = theirs[0],
                                .latency_seconds = theirs[1],
                                .wrong = static_cast<int64_t>(theirs[2])});
    }
  }
  std::ranges::sort(results.routes, {},
                    [](const PairRoute& route) { return std::pair(route.from, route.to); });
  return results;
}

std::string to_string(const PairResults& results) {
  std::string text =
      fmt::format("# {:>18} {:>20} {:>10} {:>12} {:>6}\n", "from", "to", "GB/s", "latency (us)", "#wrong");
  for (const PairRoute& route : results.routes) {
    text += fmt::format("{:>20} {:>20} {:>10.4g} {:>12.1f} {:>6}\n", results.ends[route.from],
                        results.ends[route.to], route.bytes_per_second / 1e9, route.latency_seconds * 1e6,
                        route.wrong);
  }
  return text + findings(results);
}

}  // namespace braid::cli
