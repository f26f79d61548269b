#include "planner/profiling.h"

#include <algorithm>
#include <cmath>

#include "planner/cost/cluster.h"
#include "support/statistics.h"
#include "support/units.h"

namespace braid::planner {
namespace {

// Guesses that serve until the links have been measured.
constexpr LinkSpeed unmeasured_cpu_network{.latency = 5e-5, .bytes_per_second = 1e9};
constexpr LinkSpeed unmeasured_gpu_network{.latency = 5e-5, .bytes_per_second = 10e9};
constexpr double unmeasured_gpu_link_latency = 5e-6;

// Machines of one model differ in memory by a few pages, so devices are compared in units of this.
constexpr int64_t device_memory_granule = 256 * mebibyte;

// What a process on a CPU grows by as it first runs each kernel, generates code for each shape and talks to
// each peer.
constexpr int64_t cpu_growth_bytes = 18 * mebibyte;
constexpr int64_t cpu_growth_bytes_per_thread = 2 * mebibyte;
constexpr int64_t cpu_growth_bytes_per_peer = 256 * kibibyte;

// For `DeviceProfile::reserve_bytes`.
constexpr int64_t gpu_reserve_bytes = 128 * mebibyte;
constexpr int64_t cpu_reserve_bytes = 12 * mebibyte;
constexpr int64_t cpu_reserve_bytes_before_first_step = 24 * mebibyte;

// Links whose speeds differ by less than this factor count as equal.
constexpr double least_link_difference = 1.3;

// Numbers things in the order in which they are first seen.
template <class Key>
int number_of(std::map<Key, int>& numbers, const Key& key) {
  return numbers.try_emplace(key, static_cast<int>(numbers.size())).first->second;
}

DeviceDataSheet figures_of(const HardwareSurvey::Rank& rank) {
  const DeviceDataSheet* known = find_device(rank.device);
  return known != nullptr ? *known : estimate_device(rank.device, rank.gpu);
}

Rates cpu_rates(const HardwareSurvey& hardware, Precision precision) {
  constexpr double native_bf16_speed = 4;  // These two are relative to fp32.
  constexpr double fp64_speed = 0.5;
  double speed = hardware.threads;
  if (precision == Precision::bf16 && hardware.has_fast_bf16) {
    speed *= native_bf16_speed;
  } else if (precision == Precision::fp64) {
    speed *= fp64_speed;
  }
  Rates rates;
  rates.flops *= speed;
  rates.attention_flops *= speed;
  return rates;
}

DeviceProfile estimated_device(const HardwareSurvey& hardware, const HardwareSurvey::Rank& rank,
                               Precision precision) {
  if (!hardware.on_gpus) {
    return {.name = rank.device,
            .rates = cpu_rates(hardware, precision),
            .memory_bytes = rank.memory_bytes,
            .threads = hardware.threads};
  }
  return {.name = rank.device,
          .rates = rates_of(figures_of(rank), {}, precision),
          .memory_bytes = rank.memory_bytes,
          .spare_host_bytes = std::max<int64_t>(0, hardware.spare_host_bytes)};
}

NodeProfile estimated_node(const HardwareSurvey& hardware, const HardwareSurvey::Rank& rank, int machine) {
  if (!hardware.on_gpus) {
    return {.network = unmeasured_cpu_network, .machine = machine, .name = rank.node};
  }
  return {.inside = {unmeasured_gpu_link_latency,
                     figures_of(rank).link_bandwidth * CostConstants().link_efficiency},
          .network = unmeasured_gpu_network,
          .machine = machine,
          .name = rank.node};
}

}  // namespace

Profile estimated_profile(const HardwareSurvey& hardware, Precision precision) {
  Profile profile;
  std::map<std::pair<std::string, int64_t>, int> devices;
  std::map<std::string, int> nodes;
  std::map<std::string, int> machines;
  for (const HardwareSurvey::Rank& rank : hardware.ranks) {
    const int device = number_of(devices, {rank.device, rank.memory_bytes / device_memory_granule});
    const int node = number_of(nodes, rank.node);
    const int machine = number_of(machines, rank.machine);
    profile.ranks.push_back({device, node});
    if (device == std::ssize(profile.devices)) {
      profile.devices.push_back(estimated_device(hardware, rank, precision));
    }
    profile.devices[device].memory_bytes = std::min(profile.devices[device].memory_bytes, rank.memory_bytes);
    if (node == std::ssize(profile.nodes)) {
      profile.nodes.push_back(estimated_node(hardware, rank, machine));
    }
    if (!hardware.on_gpus) {
      profile.cores.resize(machines.size());
      profile.cores[machine] += rank.cores;
    }
  }
  return profile;
}

// Once a process has run, it has stopped growing, except that NCCL allocates new buffers for each plan's
// groups.
void set_process_memory(Profile& profile, int64_t overhead_bytes, bool has_run) {
  for (DeviceProfile& device : profile.devices) {
    if (profile.is_of_gpus()) {
      device.process_bytes = overhead_bytes + gpu_growth_bytes(device.memory_bytes, profile.rank_count()) -
                             (has_run ? gpu_growth_bytes(device.memory_bytes, 1) : 0);
      device.reserve_bytes = gpu_reserve_bytes;
    } else {
      const int64_t growth = cpu_growth_bytes + device.threads * cpu_growth_bytes_per_thread +
                             profile.rank_count() * cpu_growth_bytes_per_peer;
      device.process_bytes = overhead_bytes + (has_run ? 0 : growth);
      device.reserve_bytes = has_run ? cpu_reserve_bytes : cpu_reserve_bytes_before_first_step;
    }
  }
}

int64_t spare_profiling_bytes(const Planner& planner, const parallel::Plan& current) {
  const parallel::Layout layout(planner.workload().spec(), current);
  int64_t spare = INT64_MAX;
  for (const int rank : current.working_ranks()) {
    const DeviceProfile& device = planner.profile().device_of(rank);
    const int64_t room = device.memory_bytes - device.process_bytes;
    spare = std::min(spare, room - allocator_slack(room) -
                                state_bytes(planner.workload(), layout, layout.mesh().place_of(rank).stage));
  }
  // A GPU's allocator throws at the limit, and a measurement is not worth that risk.
  constexpr int64_t usable_gpu_quarters = 3;
  return planner.profile().is_of_gpus() ? spare / 4 * usable_gpu_quarters : spare;
}

int64_t block_profiling_bytes(const ModelSpec& spec, int block, BlockShape shape) {
  const BlockDescription description = spec.describe(block, shape);
  int64_t bytes = description.saved_bytes + description.scratch_bytes;
  for (const int bucket : spec.blocks[block].buckets) {
    const int64_t gradient_bytes =
        spec.buckets[bucket].is_frozen ? 0 : element_bytes(master_of(spec.precision));
    bytes += parallel::bucket_elements(spec, bucket, shape.tensor) *
             (element_bytes(spec.precision) + gradient_bytes);
  }
  return bytes;
}

std::vector<int> profiling_turns(const Profile& profile, const std::vector<int>& ranks) {
  std::vector<int> turns(profile.rank_count(), -1);
  std::vector<int> seen(profile.cores.size());
  for (const int rank : ranks) {
    turns[rank] = 0;
    if (profile.cores.empty()) {
      continue;
    }
    const int machine = profile.node_of(rank).machine;
    const int at_once =
        std::max(1, static_cast<int>(profile.cores[machine] / profile.device_of(rank).threads));
    turns[rank] = seen[machine]++ / at_once;
  }
  return turns;
}

std::map<int, std::set<int64_t>> shapes_to_profile(const Planner& planner) {
  const int64_t batch = planner.workload().batch();
  std::map<int, std::set<int64_t>> shapes;
  const int64_t group = planner.workload().spec().sample_group;
  for (const SearchSpace::Degrees& degrees : planner.degrees()) {
    const int64_t most = std::min(split(batch, {0, degrees.plan.data}, group).size(),
                                  planner.constraints().micro_batch.value_or(batch));
    for (int stage = 0; stage < degrees.plan.pipeline; ++stage) {
      std::set<int64_t>& sizes = shapes[degrees.plan.tensor_of(stage)];
      for (int64_t size = planner.constraints().micro_batch ? most : group; size < most; size *= 2) {
        sizes.insert(size);
      }
      if (sizes.empty() || most > *sizes.rbegin()) {
        sizes.insert(most);
      }
    }
  }
  return shapes;
}

double tensor_group_seconds(const std::vector<std::vector<double>>& sweeps, const std::vector<int>& ranks,
                            int degree) {
  std::vector<double> times;
  for (size_t first = 0; first < ranks.size(); ++first) {
    for (size_t sweep = 0; sweep < sweeps.front().size(); ++sweep) {
      double& slowest = times.emplace_back(0);
      for (int member = 0; member < degree; ++member) {
        slowest = std::max(slowest, sweeps[ranks[(first + member) % ranks.size()]][sweep]);
      }
    }
  }
  return median(times);
}

void set_update_rates(Profile& profile, const Workload& workload, bool is_offloaded,
                      const std::vector<double>& seconds) {
  for (DeviceProfile& device : profile.devices) {
    std::vector<double> times;
    for (int rank = 0; rank < profile.rank_count(); ++rank) {
      if (seconds[rank] > 0 && profile.device_of(rank).name == device.name) {
        times.push_back(seconds[rank]);
      }
    }
    if (times.empty()) {
      continue;
    }
    if (is_offloaded) {
      // The arithmetic takes almost no time compared with the copies.
      device.rates.host_bytes = static_cast<double>(workload.offload_bytes()) / median(times);
    } else {
      // The gradient's norm, which is not timed, reads one number for each weight.
      device.rates.update_bytes =
          static_cast<double>(workload.update_bytes() - workload.master_bytes()) / median(times);
    }
  }
}

RankGroups groups_along(const parallel::Mesh& mesh, parallel::Axis axis, int degree) {
  RankGroups groups;
  for (int stage = 0; stage < mesh.stage_count(); ++stage) {
    const std::vector<int> ranks =
        mesh.degree(axis, stage) == degree ? mesh.all_groups(axis, stage) : std::vector<int>();
    for (auto first = ranks.begin(); first != ranks.end(); first += degree) {
      groups.emplace_back(first, first + degree);
    }
  }
  return groups;
}

LinkSpeed median_link(const std::vector<LinkSpeed>& links, const std::vector<int>& ranks) {
  std::vector<double> latencies;
  std::vector<double> rates;
  for (const int rank : ranks) {
    latencies.push_back(links[rank].latency);
    rates.push_back(links[rank].bytes_per_second);
  }
  return {median(latencies), median(rates)};
}

void equalize_similar_links(Profile& profile, LinkSpeed NodeProfile::* link) {
  std::vector<NodeProfile> nodes = profile.nodes;
  std::ranges::sort(nodes, {}, [&](const NodeProfile& node) { return (node.*link).bytes_per_second; });
  const LinkSpeed usual = nodes[(nodes.size() - 1) / 2].*link;
  for (NodeProfile& node : profile.nodes) {
    const double ratio = (node.*link).bytes_per_second / usual.bytes_per_second;
    if (std::max(ratio, 1 / ratio) < least_link_difference) {
      node.*link = usual;
    }
  }
}

void set_collective_correction(Profile& profile, const GroupLinks& links, CollectiveKind kind,
                               LinkSpeed measured) {
  // A measurement includes the wait for shared cores, which the simulator adds by itself.
  double oversubscription = 1;
  for (const Demand& demand : links.load) {
    oversubscription = std::max(oversubscription, demand.share);
  }
  const double latency = links.seconds(profile, {kind, 0});
  const double seconds = links.seconds(profile, {kind, gibibyte}) - latency;
  profile.collectives[links.route(kind)] = {
      .latency = measured.latency / latency / oversubscription,
      .transfer = gibibyte / measured.bytes_per_second / seconds / oversubscription};
}

void match_measured_step(Profile& profile, const std::vector<double>& slowdowns, const Workload& workload,
                         const parallel::Plan& plan, double seconds) {
  const parallel::Layout layout(workload.spec(), plan);
  const auto predicted = [&](double compute_factor) {
    const Profile trial = profile.scaled(compute_factor, 1).with_slowdowns(slowdowns);
    return step_time(workload, trial, PlanTopology(trial, plan), layout).total();
  };
  constexpr int iterations = 3;
  constexpr double probe_factor = 1.1;  // The slowdown by which the step's dependence on compute is found.
  for (int iteration = 0; iteration < iterations; ++iteration) {
    const double now = predicted(1);
    const double compute =
        std::clamp(std::log(predicted(probe_factor) / now) / std::log(probe_factor), 0.0, 1.0);
    const double links = 1 - compute;
    const double correction = std::log(seconds / now) / (compute * compute + links * links);
    profile = profile.scaled(std::exp(correction * compute), std::exp(correction * links));
  }
}

}  // namespace braid::planner
