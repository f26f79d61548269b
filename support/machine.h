// What this process has been given by the machine and by its environment.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace braid {

std::optional<std::string> environment_variable(const std::string& name);

/// `BRAID_NODE`, or else the host name.
std::string node_name();

/// Identical for processes that run on one kernel, and so share cores and memory, whatever their host names.
std::string machine_id();

/// The make and model of this machine's processors, or nothing if the system does not say.
std::string processor_name();

/// Sixteen hexadecimal digits that no other call gives, on any machine.
std::string random_id();

/// Equal for threads of one process, and for no others on any machine.
std::string process_id();

/// The numbers of the processors that this process may run on, and those that the one that started it may.
std::vector<int> allowed_cores();
std::vector<int> parent_cores();

/// This process's cgroup folders, each after its parents, any of which may set a limit.
std::vector<std::filesystem::path> cgroup_folders();

/// How many processors' worth of time the cgroup grants, if it sets a quota.
std::optional<double> core_quota();

/// The machine's memory, or the cgroup's limit if that is lower.
int64_t usable_memory_bytes();

/// This process's resident set, now and at its largest.
int64_t resident_bytes();
int64_t peak_resident_bytes();

/// When LLVM's OpenMP starts, it creates a file in /dev/shm to detect a second copy of itself, and only its
/// teardown deletes it. Call this once it has started, so that a process that skips that leaves nothing.
void remove_openmp_marker();

/// A folder of that name among Braid's in the user's cache, unless the user has no home.
std::optional<std::filesystem::path> user_cache(const std::string& name);
/// Likewise, a file among the user's settings.
std::optional<std::filesystem::path> user_config(const std::string& name);

}  // namespace braid
