#include "config/cluster_file.h"

#include <cstdlib>

#include "config/toml/toml.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    const braid::config::Settings settings =
        braid::config::parse_toml({reinterpret_cast<const char*>(data), size}, "cluster.toml");
    for (const braid::planner::NodeGroup& group :
         braid::config::cluster_from(settings, "cluster.toml").groups) {
      if (group.count < 1 || group.devices < 1 || group.device.memory_bytes < 1) {
        std::abort();
      }
    }
  } catch (const braid::Error& error) {
    if (error.status() != braid::ExitStatus::bad_input) {
      std::abort();
    }
  }
  return 0;
}
