#include "planner/cost/links.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace braid::planner {
namespace {

// What one core moves through the kernel's network stack.
constexpr double network_bytes_per_core = 1.5e9;

void add_demand(Load& load, int resource, double share) {
  if (load.empty() || load.back().resource != resource) {
    load.push_back({resource, 0});
  }
  load.back().share += share;
}

Load totals_of(Load parts) {
  // Groups list their nodes in runs that are in order, and merging those is far faster than a general sort.
  std::ranges::stable_sort(parts, {}, &Demand::resource);
  Load totals;
  for (const auto& [resource, share] : parts) {
    add_demand(totals, resource, share);
  }
  return totals;
}

void add_cores(Load& load, const Profile& profile, int rank, double cores) {
  const int machine = profile.node_of(rank).machine;
  add_demand(load, static_cast<int>(profile.nodes.size()) + machine, cores / profile.cores[machine]);
}

int zone_link_resource(const Profile& profile, int from, int to) {
  return static_cast<int>(profile.nodes.size() + profile.cores.size()) + from * profile.zone_count() + to;
}

// The first `hops` links of each group's ring.
GroupLinks links_along(const Profile& profile, std::span<const int> ranks, int size, int hops) {
  GroupLinks links{.size = size};
  if (size == 1) {
    return links;
  }
  double rate = std::numeric_limits<double>::infinity();
  Load exits;
  for (size_t first = 0; first < ranks.size(); first += size) {
    double latency = 0;
    for (int hop = 0; hop < hops; ++hop) {
      const int from = profile.ranks[ranks[first + hop]].node;
      const int to = profile.ranks[ranks[first + (hop + 1 == size ? 0 : hop + 1)]].node;
      const LinkSpeed& out = from == to ? profile.nodes[from].inside : profile.nodes[from].network;
      const LinkSpeed& in = from == to ? out : profile.nodes[to].network;
      double hop_latency = std::max(out.latency, in.latency);
      rate = std::min({rate, out.bytes_per_second, in.bytes_per_second});
      if (from != to) {
        add_demand(exits, from, 1 / out.bytes_per_second);
      }
      if (const int near = profile.nodes[from].zone, far = profile.nodes[to].zone; near != far) {
        const ZoneLink& link = profile.zone_links[near][far];
        hop_latency = std::max(hop_latency, link.speed.latency);
        add_demand(exits, zone_link_resource(profile, near, far), 1 / link.speed.bytes_per_second);
        links.crossings += {.bytes = 1, .cost = link.price_per_byte};
      }
      latency += hop_latency;
    }
    links.latency = std::max(links.latency, latency);
  }

  links.load = totals_of(std::move(exits));
  links.leaves_node = !links.load.empty();
  for (const Demand& exit : links.load) {
    rate = std::min(rate, 1 / exit.share);
  }
  for (Demand& exit : links.load) {
    exit.share *= rate;
  }
  links.seconds_per_byte = 1 / rate;
  if (!profile.cores.empty()) {
    links.uses_cores = !links.leaves_node;
    const double cores = links.uses_cores ? 1 : std::min(1.0, rate / network_bytes_per_core);
    for (const int rank : ranks) {
      add_cores(links.load, profile, rank, cores * hops / size);
    }
    links.load = totals_of(std::move(links.load));
  }
  return links;
}

// Adds what one group sends between zones, if each rank sends one byte in all, to `bytes` by pair of zones.
void add_zone_bytes(const Profile& profile, std::span<const int> group, std::vector<double>& bytes) {
  const int zones = profile.zone_count();
  std::vector<double> members(zones);
  for (const int rank : group) {
    ++members[profile.node_of(rank).zone];
  }
  for (int pair = 0; pair < zones * zones; ++pair) {
    if (pair / zones != pair % zones) {
      bytes[pair] += members[pair / zones] * members[pair % zones] / static_cast<double>(group.size() - 1);
    }
  }
}

void add_zone_links(GroupLinks& links, const Profile& profile, std::span<const int> ranks) {
  const int zones = profile.zone_count();
  std::vector<double> bytes(static_cast<size_t>(zones) * zones);
  for (size_t first = 0; first < ranks.size(); first += links.size) {
    add_zone_bytes(profile, ranks.subspan(first, links.size), bytes);
  }
  for (int pair = 0; pair < zones * zones; ++pair) {
    if (bytes[pair] > 0) {
      const ZoneLink& link = profile.zone_links[pair / zones][pair % zones];
      links.latency = std::max(links.latency, link.speed.latency);
      links.seconds_per_byte = std::max(links.seconds_per_byte, bytes[pair] / link.speed.bytes_per_second);
      links.crossings += ZoneTraffic{.bytes = 1, .cost = link.price_per_byte} * bytes[pair];
    }
  }
}

}  // namespace

double ring_trips(CollectiveKind kind, int size) {
  if (kind == CollectiveKind::exchange) {
    return 1;
  }
  return (kind == CollectiveKind::all_reduce ? 2.0 : 1.0) * (size - 1) / size;
}

double GroupLinks::seconds(const Profile& profile, Collective collective) const {
  if (size == 1) {
    return 0;
  }
  const auto measured = profile.collectives.find(route(collective.kind));
  const Profile::Correction correction =
      measured != profile.collectives.end() ? measured->second : Profile::Correction();
  return ring_trips(collective.kind, size) *
         (correction.latency * latency +
          correction.transfer * static_cast<double>(collective.bytes) * seconds_per_byte);
}

GroupLinks ring_links(const Profile& profile, std::span<const int> ranks, int size) {
  return links_along(profile, ranks, size, size);
}

GroupLinks all_to_all_links(const Profile& profile, std::span<const int> ranks, int size) {
  GroupLinks links{.size = size};
  std::vector<int> members(profile.nodes.size());  // Of one group, by node.
  std::vector<double> leaving(profile.nodes.size());
  for (size_t first = 0; first < ranks.size() && size > 1; first += size) {
    const std::span<const int> group = ranks.subspan(first, size);
    for (const int rank : group) {
      ++members[profile.ranks[rank].node];
    }
    for (const int rank : group) {
      const int index = profile.ranks[rank].node;
      const NodeProfile& node = profile.nodes[index];
      const double staying = static_cast<double>(members[index] - 1) / (size - 1);
      leaving[index] += 1 - staying;
      links.leaves_node |= members[index] < size;
      links.latency = std::max(links.latency, (members[index] < size ? node.network : node.inside).latency);
      links.seconds_per_byte = std::max({links.seconds_per_byte, staying / node.inside.bytes_per_second,
                                         leaving[index] / node.network.bytes_per_second});
    }
    for (const int rank : group) {
      members[profile.ranks[rank].node] = 0;
    }
  }
  if (profile.zone_count() > 1 && size > 1) {
    add_zone_links(links, profile, ranks);
  }
  // Its messages travel side by side, so its latency grows far more slowly than a ring's.
  links.latency *= 1 + std::log2(size);
  return links;
}

GroupLinks p2p_links(const Profile& profile, std::span<const int> ranks) {
  return links_along(profile, ranks, 2, 1);
}

Load compute_load(const Profile& profile, std::span<const int> ranks) {
  Load load;
  if (profile.cores.empty()) {
    return load;
  }
  for (const int rank : ranks) {
    add_cores(load, profile, rank, profile.device_of(rank).threads);
  }
  return totals_of(std::move(load));
}

}  // namespace braid::planner
