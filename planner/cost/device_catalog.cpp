#include "planner/cost/device_catalog.h"

#include <algorithm>
#include <array>
#include <map>

#include "support/text.h"
#include "support/units.h"

namespace braid::planner {
namespace {

// Compute capabilities, times ten.
constexpr int ampere = 80;
constexpr int hopper = 90;
constexpr int blackwell = 100;

// Of one multiprocessor.
struct FlopsPerCycle {
  double narrow = 0;
  double fp32 = 0;
};

FlopsPerCycle flops_per_cycle(int capability) {
  const int major_version = capability - capability % 10;
  if (major_version == blackwell) {
    return {.narrow = 8192, .fp32 = 256};
  }
  if (major_version == hopper) {
    return {.narrow = 4096, .fp32 = 256};
  }
  if (capability == ampere) {
    return {.narrow = 2048, .fp32 = 128};
  }
  return {.narrow = 1024, .fp32 = capability < ampere ? 128.0 : 256.0};
}

}  // namespace

// Data-centre cards are the SXM ones unless the name says otherwise. GeForce cards reach each other only
// through the host, which halves what their PCIe could carry.
const std::vector<DeviceDataSheet>& device_catalog() {
  static const std::vector<DeviceDataSheet> devices = {
      // Name, memory, bf16 or fp16 FLOPS, fp32 FLOPS, memory bandwidth, link bandwidth, and whether it has
      // bf16.
      {"V100-16", 16384 * mebibyte, 125e12, 15.7e12, 900e9, 150e9, false},
      {"V100-32", 32768 * mebibyte, 125e12, 15.7e12, 900e9, 150e9, false},
      {"T4", 15360 * mebibyte, 65e12, 8.1e12, 320e9, 12e9, false},
      {"A10", 23028 * mebibyte, 125e12, 31.2e12, 600e9, 24e9},
      {"A10G", 23028 * mebibyte, 70e12, 35e12, 600e9, 24e9},
      {"A40", 46068 * mebibyte, 149.7e12, 37.4e12, 696e9, 24e9},
      {"L4", 23034 * mebibyte, 121e12, 30.3e12, 300e9, 24e9},
      {"L40S", 46068 * mebibyte, 362e12, 91.6e12, 864e9, 24e9},
      {"A100-40", 40960 * mebibyte, 312e12, 19.5e12, 1555e9, 300e9},
      {"A100-80", 81920 * mebibyte, 312e12, 19.5e12, 2039e9, 300e9},
      {"A100-PCIe-40", 40960 * mebibyte, 312e12, 19.5e12, 1555e9, 24e9},
      {"A100-PCIe-80", 81920 * mebibyte, 312e12, 19.5e12, 1935e9, 24e9},
      {"H100", 81559 * mebibyte, 989e12, 67e12, 3350e9, 450e9},
      {"H100-PCIe", 81559 * mebibyte, 756e12, 51e12, 2000e9, 48e9},
      {"H100-NVL", 95830 * mebibyte, 835e12, 60e12, 3900e9, 48e9},
      {"H200-NVL", 143771 * mebibyte, 835e12, 60e12, 4800e9, 48e9},
      {"H200", 143771 * mebibyte, 989e12, 67e12, 4800e9, 450e9},
      {"GH200", 97871 * mebibyte, 989e12, 67e12, 4000e9, 450e9},
      {"B200", 183359 * mebibyte, 2250e12, 75e12, 7700e9, 900e9},
      {"Titan-RTX", 24576 * mebibyte, 130e12, 16.3e12, 672e9, 12e9, false},
      {"RTX-2080", 8192 * mebibyte, 40e12, 10.1e12, 448e9, 12e9, false},
      {"RTX-2080Ti", 11264 * mebibyte, 54e12, 13.4e12, 616e9, 12e9, false},
      {"RTX-3060", 12288 * mebibyte, 25.5e12, 12.7e12, 360e9, 12e9},
      {"RTX-3080", 10240 * mebibyte, 59.5e12, 29.8e12, 760e9, 12e9},
      {"RTX-3090", 24576 * mebibyte, 71e12, 35.6e12, 936e9, 12e9},
      {"RTX-4080", 16376 * mebibyte, 97.5e12, 48.7e12, 717e9, 12e9},
      {"RTX-4090", 24564 * mebibyte, 165e12, 82.6e12, 1008e9, 12e9},
      {"RTX-5090", 32607 * mebibyte, 209.5e12, 104.8e12, 1792e9, 24e9},
      {"RTX-A6000", 49140 * mebibyte, 155e12, 38.7e12, 768e9, 24e9},
  };
  return devices;
}

const DeviceDataSheet* find_device(const std::string& name) {
  static const std::map<std::string, std::string> other_names = {
      {"h10080", "h100"}, {"h200141", "h200"}, {"gh20096", "gh200"},          {"gh200480", "gh200"},
      {"gh96", "gh200"},  {"a1024", "a10"},    {"a10080gbpcie", "a100pcie80"}};
  std::string plain;
  for (const std::string& word : split_at(name, " -_")) {
    const std::string part = plain_name(word);
    const auto is_noise = [&](const char* prefix) { return part.starts_with(prefix); };
    if (std::ranges::none_of(std::array{"nvidia", "geforce", "tesla", "sxm", "hbm"}, is_noise)) {
      plain += part;
    }
  }
  if (plain.ends_with("gb")) {
    plain.resize(plain.size() - 2);
  }
  if (other_names.contains(plain)) {
    plain = other_names.at(plain);
  }
  const auto found = std::ranges::find(device_catalog(), plain,
                                       [](const DeviceDataSheet& device) { return plain_name(device.name); });
  return found != device_catalog().end() ? &*found : nullptr;
}

DeviceDataSheet estimate_device(const std::string& name, const GpuProperties& properties) {
  const int capability = properties.capability;
  const auto [narrow, fp32] = flops_per_cycle(capability);
  // GeForce cards accumulate in fp32 at half the rate.
  const bool is_geforce = lower_case(name).find("geforce") != std::string::npos;
  const double cycles = properties.multiprocessors * properties.clock_hertz;
  return {.name = name,
          .narrow_flops = cycles * narrow / (is_geforce ? 2 : 1),
          .fp32_flops = cycles * fp32,
          .memory_bandwidth = properties.memory_bandwidth,
          .link_bandwidth = is_geforce || capability < ampere ? pcie3_bandwidth : pcie4_bandwidth,
          .has_bf16 = capability >= ampere};
}

}  // namespace braid::planner
