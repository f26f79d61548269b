#include "runtime/autotune/survey.h"

#include <algorithm>

#include "parallel/comm/agreement.h"
#include "planner/cost/cluster.h"
#include "support/units.h"

namespace braid {
namespace {

// Numbers things in the order in which they are first seen.
template <class Key>
int number_of(std::map<Key, int>& numbers, const Key& key) {
  return numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second;
}

DeviceFigures figures_of(const Resources& resources, size_t rank) {
  const DeviceFigures* known = find_device(resources.devices[rank]);
  return known != nullptr ? *known : estimate_device(resources.devices[rank], resources.gpus[rank]);
}

Rates cpu_rates(const Resources& resources, Precision precision) {
  const bool is_fast = precision == Precision::bf16 && resources.fastest_precision == precision;
  const double speed = resources.threads * (is_fast ? 4 : precision == Precision::fp64 ? 0.5 : 1);
  Rates rates;
  rates.flops *= speed;
  rates.attention_flops *= speed;
  return rates;
}

}  // namespace

Profile survey(const Resources& resources, bool on_gpus, Precision precision) {
  Profile profile;
  std::map<std::pair<std::string, int64_t>, int> devices;
  std::map<std::string, int> nodes;
  std::map<std::string, int> machines;
  for (size_t rank = 0; rank < resources.nodes.size(); ++rank) {
    const std::string& name = resources.devices[rank];
    const int64_t memory = resources.memory_bytes[rank];
    // Machines of one model differ by a few pages.
    const int device = number_of(devices, {name, memory / (256 * mebibyte)});
    const int node = number_of(nodes, resources.nodes[rank]);
    const int machine = number_of(machines, resources.machines[rank]);
    profile.ranks.push_back({device, node});
    if (device == std::ssize(profile.devices)) {
      profile.devices.push_back({.name = name,
                                 .rates = on_gpus ? rates_of(figures_of(resources, rank), {}, precision)
                                                  : cpu_rates(resources, precision),
                                 .memory_bytes = memory,
                                 .threads = on_gpus ? 0 : resources.threads});
      if (on_gpus) {
        profile.devices.back().spare_host_bytes = std::max<int64_t>(0, resources.spare_host_bytes);
      }
    }
    profile.devices[device].memory_bytes = std::min(profile.devices[device].memory_bytes, memory);
    if (node == std::ssize(profile.nodes)) {
      NodeProfile& added =
          profile.nodes.emplace_back(NodeProfile{.network = {5e-5, 1e9}, .machine = machine});
      if (on_gpus) {
        added.inside = {5e-6, figures_of(resources, rank).link_bandwidth * Constants().link_efficiency};
      }
      if (on_gpus) {
        added.network.bytes_per_second = 10e9;
      }
    }
    if (on_gpus) {
      continue;
    }
    profile.cores.resize(machines.size());
    profile.cores[machine] += resources.cores[rank];
  }
  return profile;
}

// A process grows as it first runs each kernel, generates code for each shape and talks to each peer. Once it
// has run, that has happened. But NCCL takes its buffers anew for each plan's groups.
void measure_processes(Profile& profile, const Device& device, bool has_run, Communicator& world) {
  const auto largest =
      static_cast<int64_t>(largest_of(world, {static_cast<double>(device.overhead_bytes())})[0]);
  for (DeviceProfile& each : profile.devices) {
    const int64_t on_cpu = (18 + 2 * each.threads) * mebibyte + profile.rank_count() * (256 * kibibyte);
    const int64_t first_run = device.is_gpu() ? gpu_growth_bytes(each.memory_bytes, 1) : on_cpu;
    const int64_t growth =
        device.is_gpu() ? gpu_growth_bytes(each.memory_bytes, profile.rank_count()) : on_cpu;
    each.process_bytes = largest + growth - (has_run ? first_run : 0);
    each.reserve_bytes = (device.is_gpu() ? 128 : has_run ? 12 : 24) * mebibyte;
  }
}

}  // namespace braid
