#include "support/machine.h"

#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>

#include "support/error.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

namespace fs = std::filesystem;

int64_t status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) {
      return std::stoll(line.substr(field.size())) * kibibyte;
    }
  }
  throw failure("/proc/self/status has no {} line", field);
}

// The positive numbers that a cgroup file starts with. "max" and -1 mean no limit, and give none.
std::vector<double> limits_in(const fs::path& path) {
  std::vector<double> numbers;
  std::ifstream file(path);
  for (double number = 0; file >> number && number > 0;) {
    numbers.push_back(number);
  }
  return numbers;
}

// None, if the process has gone.
std::vector<int> cores_of(pid_t process) {
  cpu_set_t set{};
  ::sched_getaffinity(process, sizeof(set), &set);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) {
      cores.push_back(core);
    }
  }
  return cores;
}

std::optional<fs::path> user_path(const char* variable, const char* in_home, const std::string& name) {
  if (const auto base = environment_variable(variable)) {
    return fs::path(*base) / "braid" / name;
  }
  if (const auto home = environment_variable("HOME")) {
    return fs::path(*home) / in_home / "braid" / name;
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> environment_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') {
    return std::nullopt;
  }
  return value;
}

std::string node_name() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return environment_variable("BRAID_NODE").value_or(host.data());
}

std::string machine_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? node_name() : id;
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) {
      return split_at(line, ":").back();
    }
  }
  return "";
}

std::string random_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

std::string process_id() {
  static const std::string id = std::to_string(::getpid()) + "-" + std::to_string(std::random_device()());
  return id;
}

std::vector<int> allowed_cores() { return cores_of(::getpid()); }

std::vector<int> parent_cores() { return cores_of(::getppid()); }

std::vector<fs::path> cgroup_folders() {
  std::vector<fs::path> folders;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controller, path; std::getline(groups, id, ':') &&
                                         std::getline(groups, controller, ':') &&
                                         std::getline(groups, path);) {
    folders.push_back(fs::path("/sys/fs/cgroup") / controller);
    for (const fs::path& part : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

std::optional<double> core_quota() {
  std::optional<double> quota;
  for (const fs::path& folder : cgroup_folders()) {
    std::vector<double> time_and_period;
    for (const char* name : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      for (const double number : limits_in(folder / name)) {
        time_and_period.push_back(number);
      }
    }
    if (time_and_period.size() != 2) {
      continue;
    }
    const double cores = time_and_period[0] / time_and_period[1];
    quota = std::min(quota.value_or(cores), cores);
  }
  return quota;
}

int64_t usable_memory_bytes() {
  auto bytes = static_cast<double>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  for (const fs::path& folder : cgroup_folders()) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      for (const double limit : limits_in(folder / name)) {
        bytes = std::min(bytes, limit);
      }
    }
  }
  return static_cast<int64_t>(bytes);
}

int64_t resident_bytes() { return status_bytes("VmRSS:"); }

// Not getrusage, whose maximum starts from that of the process that launched this one.
int64_t peak_resident_bytes() { return status_bytes("VmHWM:"); }

void remove_openmp_marker() {
  ::shm_unlink(fmt::format("/__KMP_REGISTERED_LIB_{}_{}", ::getpid(), ::getuid()).c_str());
}

std::optional<fs::path> user_cache(const std::string& name) {
  return user_path("XDG_CACHE_HOME", ".cache", name);
}

std::optional<fs::path> user_config(const std::string& name) {
  return user_path("XDG_CONFIG_HOME", ".config", name);
}

}  // namespace braid
