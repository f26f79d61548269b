// Whether a machine is set up for training. Each check takes well under a millisecond.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace braid {

struct Diagnosis {
  enum class Level { ok, warning, problem };

  std::string subject;
  std::string found;
  Level level = Level::ok;
  std::string remedy;  ///< Empty if the level is ok.
};

struct HealthRequirements {
  std::vector<std::filesystem::path> folders;  ///< Output folders, which need not exist yet.
  int ranks = 1;                               ///< The world size.
  int local_ranks = 1;
  bool uses_gpus = false;
};

/// Shared memory, locked memory, open files, the cgroup's limits and the disks.
std::vector<Diagnosis> check_health(const HealthRequirements& demands);

/// If /dev/shm is too full for `ranks` more ranks, returns a message with the fix.
std::optional<std::string> shared_memory_shortage(int ranks = 1);

/// Raises the limit as far as is allowed. Coordinators, agents and the socket transport hold several for each
/// node or rank.
void raise_open_file_limit();

}  // namespace braid
