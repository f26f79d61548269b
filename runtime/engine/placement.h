// Which device each rank computes on.
#pragma once

#include "config/schema/training_config.h"
#include "kernels/device.h"
#include "parallel/comm/communicator.h"

namespace braid::runtime {

/// What one rank has to choose from.
struct RankDevices {
  std::string node;
  std::string process;
  kernels::VisibleGpus gpus;
};

/// For each rank, which of its visible GPUs it takes, or nothing at all if the job runs on CPUs.
///
/// Processes that see the same GPUs take them in order of rank, so one that sees a single GPU uses it.
/// Threads of one process share a GPU. Two processes on one GPU are bad input, as are GPUs for only some
/// ranks.
std::vector<int> assign_gpus(const std::vector<RankDevices>& seats, config::DeviceChoice choice);

struct DeviceAssignment {
  std::shared_ptr<const kernels::Device> device;
  /// The ranks of `host` again, as a group that also takes tensors on the device.
  std::unique_ptr<parallel::Communicator> world;
  int sharers = 1;  ///< The ranks, as threads of this process, that share the device and its allocator.
  std::string why_no_gpu;  ///< Set if the machine seems to have a GPU, and "auto" could not use it.
};

/// Opens each rank's device and connects them. Collective.
DeviceAssignment place_ranks(config::DeviceChoice choice, parallel::Communicator& host);

}  // namespace braid::runtime
