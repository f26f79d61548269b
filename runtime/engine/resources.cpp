#include "runtime/engine/resources.h"

#include <ATen/Parallel.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <mutex>
#include <sstream>

#include "parallel/comm/agreement.h"
#include "support/affinity.h"
#include "support/error.h"
#include "support/health.h"
#include "support/machine.h"
#include "support/range.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

int64_t sharers_of(int core, const std::vector<std::vector<int>>& everyone) {
  return std::ranges::count_if(everyone,
                               [&](const auto& theirs) { return std::ranges::binary_search(theirs, core); });
}

double fair_cores(const std::vector<int>& mine, const std::vector<std::vector<int>>& everyone) {
  double cores = 1e-6;  // Three thirds must come to one.
  for (const int core : mine) {
    cores += 1.0 / static_cast<double>(sharers_of(core, everyone));
  }
  return cores;
}

bool may_pin() {
  const std::string choice = environment_variable("BRAID_PIN").value_or("on");
  if (choice != "on" && choice != "off") {
    throw bad_input("BRAID_PIN is '{}', but must be on or off", choice);
  }
  return choice == "on";
}

// Ranks that were all given the same cores divide them. Together they keep every one, so two jobs on a
// machine do not crowd onto its first few.
std::vector<int> own_cores(const std::vector<std::vector<int>>& everyone, int index, int threads) {
  const std::vector<int>& cores = everyone[index];
  const auto ranks = static_cast<int>(everyone.size());
  if (std::ranges::count(everyone, cores) < ranks || std::ssize(cores) < int64_t{ranks} * threads) {
    return {};
  }
  const std::vector<int> ordered = by_nearness(cores);
  const Range mine = split(std::ssize(ordered), {index, ranks});
  return {ordered.begin() + mine.begin, ordered.begin() + mine.end};
}

}  // namespace

int fair_threads(const std::vector<int>& mine, const std::vector<std::vector<int>>& everyone) {
  return std::max(1, static_cast<int>(fair_cores(mine, everyone)));
}

Resources claim_resources(const DeviceAssignment& placement) {
  parallel::Communicator& world = *placement.world;
  const kernels::Device& device = *placement.device;
  Resources resources{
      .nodes = gather_text(world, node_name()),
      .machines = gather_text(world, machine_id()),
      .devices = gather_text(world, device.is_gpu() ? device.name() : "CPU " + processor_name())};
  const std::vector<int> mine = allowed_cores();
  const std::vector<std::string> core_lists = gather_text(world, fmt::to_string(fmt::join(mine, " ")));
  std::vector<std::vector<int>> neighbours;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (resources.machines[rank] != resources.machines[world.rank()]) {
      continue;
    }
    std::istringstream list(core_lists[rank]);
    neighbours.emplace_back(std::istream_iterator<int>(list), std::istream_iterator<int>());
  }

  for (const int core : parent_cores()) {
    resources.unbound_cores += sharers_of(core, neighbours) == 0 ? 1 : 0;
  }

  const auto local_ranks = static_cast<double>(neighbours.size());
  const double granted = core_quota().value_or(std::numeric_limits<double>::infinity()) / local_ranks;
  double threads = std::min<double>(fair_threads(mine, neighbours), granted);
  if (const auto wanted = parse_integer(environment_variable("OMP_NUM_THREADS").value_or(""))) {
    threads = static_cast<double>(*wanted);
  }

  const double memory =
      static_cast<double>(device.memory_bytes()) / (device.is_gpu() ? placement.sharers : local_ranks);
  // CUDA's libraries take about a gibibyte more once they are used.
  const double spare_host = static_cast<double>(usable_memory_bytes()) / local_ranks -
                            static_cast<double>(resident_bytes() + gibibyte);
  // A GPU that is fast in one of these is fast in those before it, and a CPU is never fastest in fp16.
  constexpr std::array by_age = {Precision::fp32, Precision::fp16, Precision::bf16};
  const auto age =
      static_cast<double>(std::ranges::find(by_age, device.fastest_precision()) - by_age.begin());

  for (const std::vector<double>& theirs :
       gather_numbers(world, {memory, std::min(fair_cores(mine, neighbours), granted)})) {
    resources.memory_bytes.push_back(static_cast<int64_t>(theirs[0]));
    resources.cores.push_back(theirs[1]);
  }

  const GpuProperties gpu = device.gpu_properties();
  for (const std::vector<double>& theirs :
       gather_numbers(world, {static_cast<double>(gpu.capability), static_cast<double>(gpu.multiprocessors),
                              gpu.clock_hertz, gpu.memory_bandwidth})) {
    resources.gpus.push_back(
        {static_cast<int>(theirs[0]), static_cast<int>(theirs[1]), theirs[2], theirs[3]});
  }

  // Ranks with equal numbers of threads sum in the same order, so replicated weights stay bit for bit alike.
  const std::vector<double> negated = largest_of(world, {-threads, -age, -spare_host});
  resources.spare_host_bytes = static_cast<int64_t>(-negated[2]);
  resources.threads = std::max(1, static_cast<int>(-negated[0]));
  resources.fastest_precision = by_age.at(static_cast<size_t>(-negated[1]));

  const std::vector<std::string> processes = gather_text(world, process_id());
  if (may_pin() && !device.is_gpu() && std::ranges::count(processes, process_id()) == 1) {
    const auto& machines = resources.machines;
    const auto before = std::count(machines.begin(), machines.begin() + world.rank(), machines[world.rank()]);
    resources.own_cores = own_cores(neighbours, static_cast<int>(before), resources.threads);
  }

  static std::mutex ranks_may_be_threads;
  const std::scoped_lock lock(ranks_may_be_threads);
  if (at::get_num_threads() != resources.threads) {
    at::set_num_threads(resources.threads);
  }
  remove_openmp_marker();
  return resources;
}

std::vector<std::string> health_warnings(const DeviceAssignment& placement, const Resources& resources,
                                         const std::vector<std::filesystem::path>& folders) {
  parallel::Communicator& world = *placement.world;
  const std::string& node = resources.nodes[world.rank()];
  const HealthRequirements demands{folders, world.size(),
                                   static_cast<int>(std::ranges::count(resources.nodes, node)),
                                   placement.device->is_gpu()};
  const std::vector<Diagnosis> diagnoses = check_health(demands);
  std::vector<double> firsts;  // By check, and negated: the first rank that fails it.
  firsts.reserve(diagnoses.size());
  for (const Diagnosis& each : diagnoses) {
    firsts.push_back(-(each.level == Diagnosis::Level::ok ? world.size() : world.rank()));
  }
  firsts = largest_of(world, firsts);
  std::vector<std::string> warnings;
  for (size_t check = 0; check < diagnoses.size(); ++check) {
    const Diagnosis& mine = diagnoses[check];
    if (const int first = static_cast<int>(-firsts[check]); first < world.size()) {
      warnings.push_back(broadcast_text(
          world, first, fmt::format("{} on {}: {}. {}.", mine.subject, node, mine.found, mine.remedy)));
    }
  }
  return warnings;
}

}  // namespace braid::runtime
