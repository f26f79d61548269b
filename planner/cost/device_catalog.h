// The data sheets of known GPUs.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/gpu_properties.h"

namespace braid::planner {

/// What a transfer between two GPUs achieves over PCIe, in bytes a second.
inline constexpr double pcie3_bandwidth = 12e9;
inline constexpr double pcie4_bandwidth = 24e9;

/// A GPU as its data sheet has it. Rates are for a second, and for dense products that sum in fp32.
struct DeviceDataSheet {
  std::string name;
  int64_t memory_bytes = 0;
  double narrow_flops = 0;  ///< In bf16 and fp16.
  double fp32_flops = 0;
  double memory_bandwidth = 0;
  double link_bandwidth = 0;  ///< To the others of its node, one way, in the nodes that it usually comes in.
  bool has_bf16 = true;       ///< Those that have it also have flash attention.
};

const std::vector<DeviceDataSheet>& device_catalog();

/// The entry of a name, however it is spaced and capitalised, or of the name that its driver gives. Null if
/// none.
const DeviceDataSheet* find_device(const std::string& name);

/// The rates of a card that has no entry, from its multiprocessors and clocks. It is taken to be on PCIe.
DeviceDataSheet estimate_device(const std::string& name, const GpuProperties& properties);

}  // namespace braid::planner
