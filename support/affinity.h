// Which processors are near each other, and keeping a process on some.
#pragma once

#include <filesystem>
#include <vector>

namespace braid {

/// `cores` by NUMA node, and within one by physical core, so that any run of them is close together.
std::vector<int> by_nearness(std::vector<int> cores,
                             const std::filesystem::path& topology = "/sys/devices/system/cpu");

/// Keeps all this process's threads on `cores`, as far as the system allows. The memory that they touch first
/// then comes from those cores' NUMA node.
void pin_process(const std::vector<int>& cores);

}  // namespace braid
