// CPU affinity: ordering cores by NUMA locality, and pinning a process to some of them.
#pragma once

#include <filesystem>
#include <vector>

namespace braid {

/// `cores` by NUMA node, and within one by physical core, so that any run of them is close together.
std::vector<int> by_nearness(std::vector<int> cores,
                             const std::filesystem::path& topology = "/sys/devices/system/cpu");

/// While it lives, keeps all this process's threads on `cores`, as far as the system allows. The memory that
/// they touch first then comes from those cores' NUMA node.
class Pin {
 public:
  explicit Pin(const std::vector<int>& cores);
  ~Pin();
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

 private:
  std::vector<int> before_;
};

}  // namespace braid
