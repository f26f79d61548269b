#include "cli/doctor/doctor.h"

#include <ATen/Version.h>
#include <fmt/ranges.h>
#include <torch/version.h>

#include <algorithm>
#include <fstream>

#include "cli/doctor/bucket.h"
#include "cli/netbench/collective_benchmark.h"
#include "launch/net/address.h"
#include "launch/net/codec.h"
#include "parallel/comm/agreement.h"
#include "runtime/engine/placement.h"
#include "support/files.h"
#include "support/health.h"
#include "support/machine.h"
#include "support/nccl_settings.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"
#include "support/version.h"

namespace braid::cli {
namespace {

using Level = Diagnosis::Level;
using Diagnoses = std::vector<Diagnosis>;

Diagnosis check_processor() {
  const std::string instructions = at::get_cpu_capability();
  Diagnosis found{"processor", fmt::format("{}, {} for this rank, with {}; fastest in {}", processor_name(),
                                           counted(std::ssize(allowed_cores()), "core"), instructions,
                                           name_of(kernels::cpu_device().fastest_precision()))};
  if (instructions.starts_with("AVX")) {
    return found;
  }
  found.level = Level::warning;
  found.remedy =
      "Without AVX2, training on CPUs is slow. Unset ATEN_CPU_CAPABILITY, or in a virtual machine "
      "pass the host's processor through";
  return found;
}

// The first word in the driver's version file that looks like 550.54.15.
std::string driver_version() {
  std::ifstream file("/proc/driver/nvidia/version");
  for (std::string word; file >> word;) {
    if (word.find('.') != std::string::npos && parse_integer(split_at(word, ".").front())) {
      return word;
    }
  }
  return "";
}

Diagnosis check_gpus(const kernels::VisibleGpus& gpus) {
  if (!gpus.uuids.empty()) {
    return {"GPUs", counted(std::ssize(gpus.uuids), "GPU")};
  }
  if (driver_version().empty()) {
    return {"GPUs", "none, as " + gpus.why_none};
  }
  return {
      .subject = "GPUs",
      .found = "the machine has NVIDIA's driver, but " + gpus.why_none,
      .level = Level::warning,
      .remedy =
          "Use a build with CUDA that the driver is new enough for, and ask for GPUs: docker run --gpus all, "
          "or Slurm's --gpus-per-node"};
}

std::string describe_interface(const std::string& name, const std::string& address) {
  const auto number = [&](const char* file) {
    int64_t value = 0;
    std::ifstream(std::filesystem::path("/sys/class/net") / name / file) >> value;
    return value;
  };
  std::string text = name + " " + address;
  if (const int64_t bytes = number("mtu"); bytes > 0) {
    text += fmt::format(", MTU {}", bytes);
  }
  if (const int64_t megabits = number("speed"); megabits > 0) {
    text += fmt::format(", {:g} Gbit/s", static_cast<double>(megabits) / 1000);
  }
  return text;
}

// Lists the interfaces that are up, and checks that the variables of NCCL and UCX name one of them.
Diagnoses check_interfaces() {
  std::vector<std::string> names;
  std::vector<std::string> descriptions;
  for (const auto& [address, name, is_up] : launch::own_interfaces()) {
    if (!is_up || std::ranges::count(names, name) > 0) {
      continue;
    }
    names.push_back(name);
    if (name != "lo") {
      descriptions.push_back(describe_interface(name, address));
    }
  }
  std::error_code absent;
  for (const std::filesystem::directory_entry& device :
       std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    names.push_back(device.path().filename());
    descriptions.push_back(names.back() + " (RDMA)");
  }
  std::vector<Diagnosis> found{
      {"interfaces", descriptions.empty() ? "only loopback" : fmt::to_string(fmt::join(descriptions, "; "))}};

  // Both variables take a list. NCCL's holds prefixes, or exact names after "="; UCX's may add ":port".
  for (const char* variable : {"NCCL_SOCKET_IFNAME", "UCX_NET_DEVICES"}) {
    const bool is_nccls = std::string_view(variable).starts_with("NCCL");
    const std::string value =
        (is_nccls ? nccl_setting(variable) : environment_variable(variable)).value_or("all");
    if (value == "all" || value.starts_with('^')) {
      continue;
    }
    const bool has_prefixes = is_nccls && !value.starts_with('=');
    const auto is_here = [&](const std::string& wanted) {
      return !wanted.empty() && std::ranges::any_of(names, [&](const std::string& name) {
        return has_prefixes ? name.starts_with(wanted) : name == wanted;
      });
    };
    if (std::ranges::any_of(split_at(value, ",=:"), is_here)) {
      continue;
    }
    found.push_back({.subject = variable,
                     .found = value + " names no interface that is up here",
                     .level = Diagnosis::Level::warning,
                     .remedy = fmt::format("Unset it, or choose from {}", fmt::join(names, ", "))});
  }
  return found;
}

Diagnoses examine_node(const std::filesystem::path& folder, HealthRequirements demands) {
  demands.folders = {is_in_bucket(folder) ? "." : folder};
  const kernels::VisibleGpus gpus = kernels::visible_gpus();
  demands.uses_gpus = !gpus.uuids.empty();
  // Without a launcher, the checks assume a job that uses all the GPUs.
  demands.local_ranks = std::max(demands.local_ranks, static_cast<int>(gpus.uuids.size()));
  const std::string driver = driver_version();
  Diagnoses found{{"versions", fmt::format("Braid {}, LibTorch {}, {}", version(), TORCH_VERSION,
                                           driver.empty() ? "no GPU driver" : "driver " + driver)},
                  check_processor(),
                  check_gpus(gpus)};
  for (const Diagnoses& more : {check_health(demands), check_interfaces()}) {
    found.insert(found.end(), more.begin(), more.end());
  }
  if (is_in_bucket(folder)) {
    std::ranges::move(check_bucket(folder), std::back_inserter(found));
  } else if (!is_present(folder)) {
    found.push_back({.subject = "folder",
                     .found = folder.string() + " is not there",
                     .level = Level::warning,
                     .remedy = "If it should be a disk of its own, mount that first"});
  }
  return found;
}

// Collective.
Diagnosis check_collective(parallel::Communicator& world) {
  try {
    const runtime::DeviceAssignment placement = runtime::place_ranks(config::DeviceChoice::automatic, world);
    const int64_t wrong = CollectiveBenchmark({.bytes = 4 * mebibyte}, *placement.device, *placement.world)
                              .wrong(/*in_place=*/true);
    const std::string sum = fmt::format("a sum over {} on {}", counted(world.size(), "rank"),
                                        placement.device->is_gpu() ? placement.device->name() : "CPUs");
    if (wrong == 0) {
      return {"all-reduce", sum + " is right"};
    }
    return {.subject = "all-reduce",
            .found = fmt::format("{} has {}", sum, counted(wrong, "wrong value")),
            .level = Level::problem,
            .remedy = "Do not train here. `braid netbench --pairs` may find the faulty link"};
  } catch (const AgreedError& error) {
    return {.subject = "all-reduce",
            .found = "the ranks cannot be given devices",
            .level = Level::problem,
            .remedy = error.what()};
  }
}

const char* level_name(Level level) {
  switch (level) {
    case Level::ok:
      return "ok";
    case Level::warning:
      return "warning";
    case Level::problem:
      return "problem";
  }
  return "unknown";
}

std::string section(const std::string& title, const Diagnoses& diagnoses) {
  std::string text = title + "\n";
  for (const auto& [subject, found, level, remedy] : diagnoses) {
    text += fmt::format("  {:8} {}: {}\n", level_name(level), subject, found);
    if (!remedy.empty()) {
      text += fmt::format("  {:8} {}.\n", "", remedy);
    }
  }
  return text;
}

}  // namespace

void doctor(const std::filesystem::path& folder, parallel::Communicator& world) {
  const std::vector<std::string> nodes = gather_text(world, node_name());
  const auto ranks_on = [&](const std::string& node) {
    return static_cast<int>(std::ranges::count(nodes, node));
  };
  const bool is_node_leader = std::ranges::find(nodes, node_name()) - nodes.begin() == world.rank();
  const std::vector<std::string> reports = gather_text(
      world, is_node_leader ? launch::encode(examine_node(
                                  folder, {.ranks = world.size(), .local_ranks = ranks_on(node_name())}))
                            : "");

  std::map<Level, int64_t> counts;
  const auto show = [&](const std::string& title, const Diagnoses& diagnoses) {
    for (const Diagnosis& diagnosis : diagnoses) {
      ++counts[diagnosis.level];
    }
    if (world.rank() == 0) {
      print(section(title, diagnoses));
    }
  };
  std::map<std::string, std::string> nodes_by_versions;
  for (int rank = 0; rank < world.size(); ++rank) {
    const std::optional<Diagnoses> diagnoses = launch::decode<Diagnoses>(reports[rank]);
    if (!diagnoses) {
      continue;
    }
    show(fmt::format("{} ({})", nodes[rank], counted(ranks_on(nodes[rank]), "rank")), *diagnoses);
    nodes_by_versions.emplace(diagnoses->front().found, nodes[rank]);
  }
  // This runs after the nodes' findings are printed, in case it hangs.
  Diagnoses shared{check_collective(world)};
  if (nodes_by_versions.size() > 1) {
    shared.push_back({.subject = "versions",
                      .found = fmt::format("{} and {} differ", nodes_by_versions.begin()->second,
                                           nodes_by_versions.rbegin()->second),
                      .level = Level::warning,
                      .remedy = "Give all the nodes the same image and driver"});
  }
  show("All ranks", shared);
  const std::string summary =
      counted(counts[Level::problem], "problem") + " and " + counted(counts[Level::warning], "warning");
  barrier(world);  // No rank may exit before the findings are printed.
  if (counts[Level::problem] > 0) {
    throw AgreedError(ExitStatus::failed, "the doctor found " + summary);
  }
  if (world.rank() == 0) {
    print(summary + ".\n");
  }
}

}  // namespace braid::cli
