#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "runtime/engine/placement.h"

namespace braid::runtime {

/// What the ranks have to work with.
struct Resources {
  std::vector<std::string> nodes;  ///< This and the next five are by rank.
  std::vector<std::string> machines;
  std::vector<std::string> devices;
  std::vector<GpuProperties> gpus;
  std::vector<int64_t> memory_bytes;  ///< Its share of its device's.
  std::vector<double> cores;          ///< Its share of its machine's, which may be less than one.

  int64_t spare_host_bytes = 0;  ///< For a rank on a GPU: what is left of its share of the machine's memory.
  int threads = 1;               ///< This, the last and the precision suit the least of the ranks.
  Precision fastest_precision = Precision::fp32;
  int unbound_cores = 0;       ///< Those of this rank's machine that its launcher may use, but no rank may.
  std::vector<int> own_cores;  ///< Those to which this rank should keep, or none if it is to stay free.
};

/// Divides each machine's cores and memory among its ranks, and sets this rank's number of threads.
/// Collective.
Resources claim_resources(const DeviceAssignment& placement);

/// What the doctor's quick checks find, each kind for the first node that has it. The job will write to
/// `folders`. Collective.
std::vector<std::string> health_warnings(const DeviceAssignment& placement, const Resources& resources,
                                         const std::vector<std::filesystem::path>& folders);

/// The threads that a rank allowed on the cores `mine` should run, given the cores that each of its
/// machine's ranks is allowed on, itself included. A core that several may use counts as a fraction.
int fair_threads(const std::vector<int>& mine, const std::vector<std::vector<int>>& everyone);

}  // namespace braid::runtime
