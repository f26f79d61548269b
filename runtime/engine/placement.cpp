#include "runtime/engine/placement.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <set>
#include <sstream>

#include "parallel/comm/agreement.h"
#include "parallel/comm/device_groups.h"
#include "runtime/engine/gpu_error.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::runtime {
namespace {

bool lacks_gpu(const RankDevices& seat) { return seat.gpus.uuids.empty(); }

std::vector<RankDevices> gather_seats(const kernels::VisibleGpus& mine, parallel::Communicator& host) {
  const std::vector<std::string> nodes = gather_text(host, node_name());
  const std::vector<std::string> processes = gather_text(host, process_id());
  const std::vector<std::string> uuids = gather_text(host, fmt::to_string(fmt::join(mine.uuids, " ")));
  const std::vector<std::string> reasons = gather_text(host, mine.why_none);
  std::vector<RankDevices> seats;
  for (int rank = 0; rank < host.size(); ++rank) {
    std::istringstream list(uuids[rank]);
    seats.push_back(
        {nodes[rank],
         processes[rank],
         {{std::istream_iterator<std::string>(list), std::istream_iterator<std::string>()}, reasons[rank]}});
  }
  return seats;
}

void require_gpus(const std::vector<RankDevices>& seats, config::DeviceChoice choice) {
  const auto seat = std::ranges::find_if(seats, lacks_gpu);
  if (seat == seats.end()) {
    return;
  }
  const std::string who =
      std::ranges::all_of(seats, lacks_gpu)
          ? "there is no GPU to use"
          : fmt::format("rank {} on {} has no GPU to use", seat - seats.begin(), seat->node);
  throw GpuError(
      bad_input(R"({}, but {}: {}. Fix that, or set train.device = "cpu")",
                choice == config::DeviceChoice::cuda ? R"(train.device is "cuda")" : "some ranks have GPUs",
                who, seat->gpus.why_none),
      seat->node);
}

// As `with_synced_errors`, but the error names the node of the rank that had it.
void together_on_gpus(parallel::Communicator& host, const std::function<void()>& work) {
  std::string own_fault = node_name();
  try {
    with_synced_errors(host, [&] {
      work();
      own_fault.clear();
    });
  } catch (const AgreedError& error) {
    const std::vector<std::string> faults = gather_text(host, own_fault);
    throw GpuError(error, *std::ranges::find_if_not(faults, &std::string::empty));
  }
}

}  // namespace

std::vector<int> assign_gpus(const std::vector<RankDevices>& seats, config::DeviceChoice choice) {
  if (choice == config::DeviceChoice::cpu) {
    return {};
  }
  if (choice == config::DeviceChoice::automatic && std::ranges::all_of(seats, lacks_gpu)) {
    return {};
  }
  require_gpus(seats, choice);

  std::map<std::vector<std::string>, std::vector<std::string>> processes_by_view;
  std::map<std::string, size_t> first_ranks_by_uuid;
  std::vector<int> indices;
  for (const auto& [node, process, gpus] : seats) {
    std::vector<std::string>& neighbours = processes_by_view[gpus.uuids];
    const auto place = std::ranges::find(neighbours, process) - neighbours.begin();
    if (place == std::ssize(neighbours)) {
      neighbours.push_back(process);
    }
    const auto index = static_cast<int>(place % std::ssize(gpus.uuids));
    const size_t first = first_ranks_by_uuid.emplace(gpus.uuids[index], indices.size()).first->second;
    if (seats[first].process != process) {
      throw GpuError(
          bad_input(
              "ranks {} and {} would share {} on {}, where rank {} sees {}. Each rank needs a GPU of its "
              R"(own: start fewer ranks, list more GPUs in CUDA_VISIBLE_DEVICES, or set train.device = "cpu")",
              first, indices.size(), gpus.uuids[index], node, indices.size(),
              counted(std::ssize(gpus.uuids), "GPU")),
          node);
    }
    indices.push_back(index);
  }
  return indices;
}

DeviceAssignment place_ranks(config::DeviceChoice choice, parallel::Communicator& host) {
  kernels::VisibleGpus visible;
  together_on_gpus(host, [&] {
    if (choice != config::DeviceChoice::cpu) {
      visible = kernels::visible_gpus();
    }
  });
  const std::vector<RankDevices> seats = gather_seats(visible, host);
  DeviceAssignment placement{.device = {&kernels::cpu_device(), [](const kernels::Device* /*static*/) {}},
                             .world = first_ranks(host, host.size())};
  const std::vector<int> indices = assign_gpus(seats, choice);
  together_on_gpus(host, [&] {
    if (!indices.empty()) {
      placement.device = kernels::open_gpu(indices[host.rank()]);
    }
  });

  if (indices.empty()) {
    placement.sharers = static_cast<int>(std::ranges::count(seats, process_id(), &RankDevices::process));
    std::error_code unreadable;
    if (std::filesystem::exists("/dev/nvidiactl", unreadable)) {
      placement.why_no_gpu = visible.why_none;
    }
    return placement;
  }
  std::multiset<std::string> taken;
  for (int rank = 0; rank < host.size(); ++rank) {
    taken.insert(seats[rank].gpus.uuids[indices[rank]]);
  }
  placement.sharers = static_cast<int>(taken.count(visible.uuids[indices[host.rank()]]));
  const bool any_shared = std::ranges::adjacent_find(taken) != taken.end();
  placement.world = any_shared ? staged_group(std::move(placement.world))
                               : nccl_group(std::move(placement.world), placement.device->id());
  return placement;
}

}  // namespace braid::runtime
