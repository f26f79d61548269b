#include "planner/cost/cluster.h"

#include <algorithm>

#include "support/units.h"

namespace braid::planner {
namespace {

// The driver keeps one part in this many of a GPU's memory.
constexpr int64_t driver_memory_divisor = 64;

// A fresh CUDA context, and what its kernels and libraries add once they have run.
constexpr int64_t cuda_context_bytes = 600 * mebibyte;
constexpr int64_t cuda_growth_bytes = 512 * mebibyte;

// NCCL's buffers are allowed 5% of a GPU's memory, up to a limit.
constexpr int64_t nccl_memory_divisor = 20;
constexpr int64_t most_nccl_bytes = 3 * gibibyte;

constexpr double seconds_per_microsecond = 1e-6;
constexpr double bytes_per_gb = 1e9;

int index_of(const std::vector<std::string>& zones, const std::string& zone) {
  return static_cast<int>(std::ranges::find(zones, zone) - zones.begin());
}

// In the order of their first nodes.
std::vector<std::string> zones_of(const Cluster& cluster) {
  std::vector<std::string> zones;
  for (const NodeGroup& group : cluster.groups) {
    if (std::ranges::count(zones, group.zone) == 0) {
      zones.push_back(group.zone);
    }
  }
  return zones;
}

std::vector<std::vector<ZoneLink>> zone_links_of(const Cluster& cluster,
                                                 const std::vector<std::string>& zones) {
  if (zones.size() < 2) {
    return {};
  }
  std::vector links(zones.size(), std::vector<ZoneLink>(zones.size()));
  for (const ClusterLink& link : cluster.links) {
    const int first = index_of(zones, link.zones[0]);
    const int second = index_of(zones, link.zones[1]);
    if (std::max(first, second) < std::ssize(zones)) {
      links[first][second] = links[second][first] = {
          .speed = {link.latency_seconds.value_or(0), link.bandwidth * CostConstants().network_efficiency},
          .price_per_byte = link.price_per_gb / bytes_per_gb};
    }
  }
  return links;
}

}  // namespace

int NodeGroup::usable_devices() const {
  return host_memory ? static_cast<int>(std::min<int64_t>(devices, *host_memory / host_bytes_per_rank))
                     : devices;
}

int64_t nccl_allowance(int64_t memory_bytes, int ranks) {
  return ranks > 1 ? std::min(most_nccl_bytes, memory_bytes / nccl_memory_divisor) : 0;
}

int64_t gpu_growth_bytes(int64_t memory_bytes, int ranks) {
  return cuda_growth_bytes + nccl_allowance(memory_bytes, ranks);
}

Rates rates_of(const DeviceDataSheet& device, const CostConstants& constants, Precision precision) {
  // Few GPUs do fp64 as fast as this, but no plan's rank depends much on it.
  const double peak = element_bytes(precision) == 2
                          ? device.narrow_flops
                          : device.fp32_flops / (precision == Precision::fp64 ? 2 : 1);
  return {.flops = peak * constants.matmul_efficiency,
          .attention_flops = peak * constants.attention_efficiency,
          .memory_bytes = device.memory_bandwidth * constants.memory_efficiency,
          .update_bytes = device.memory_bandwidth * constants.update_efficiency,
          .score_bytes = constants.score_passes * static_cast<double>(element_bytes(precision)),
          .kernel_seconds = constants.kernel_microseconds * seconds_per_microsecond,
          .launch_seconds = constants.launch_microseconds * seconds_per_microsecond,
          .interference = constants.interference};
}

Profile profile_of(const Cluster& cluster, Precision precision) {
  int ranks = 0;
  for (const NodeGroup& group : cluster.groups) {
    ranks += group.count * group.usable_devices();
  }
  const std::vector<std::string> zones = zones_of(cluster);
  Profile profile{.zone_links = zone_links_of(cluster, zones)};
  for (const NodeGroup& group : cluster.groups) {
    const CostConstants& constants = group.constants;
    const LinkSpeed inside{constants.link_microseconds * seconds_per_microsecond,
                           group.device.link_bandwidth * constants.link_efficiency};
    const LinkSpeed network{constants.network_microseconds * seconds_per_microsecond,
                            group.network.value_or(1) * constants.network_efficiency};
    for (int node = 0; node < group.count; ++node) {
      profile.ranks.insert(
          profile.ranks.end(), group.usable_devices(),
          {static_cast<int>(profile.devices.size()), static_cast<int>(profile.nodes.size())});
      profile.nodes.push_back({.inside = inside,
                               .network = network,
                               .price_per_hour = group.price_per_hour.value_or(0),
                               .zone = index_of(zones, group.zone)});
    }
    const int64_t usable = group.device.memory_bytes - group.device.memory_bytes / driver_memory_divisor;
    profile.devices.push_back({.name = group.device.name,
                               .rates = rates_of(group.device, constants, precision),
                               .memory_bytes = usable,
                               .process_bytes = cuda_context_bytes + gpu_growth_bytes(usable, ranks)});
    if (const std::optional<int64_t> host_memory = group.host_memory) {
      profile.devices.back().spare_host_bytes =
          *host_memory / std::max(1, group.usable_devices()) - host_bytes_per_rank;
    }
  }
  return profile;
}

}  // namespace braid::planner
