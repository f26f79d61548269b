#include "support/health.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "support/machine.h"
#include "support/units.h"

namespace braid {
namespace {

namespace fs = std::filesystem;
using Level = Diagnosis::Level;

constexpr const char* shared_folder = "/dev/shm";
constexpr const char* shared_memory_remedy =
    "Give it more: docker run --shm-size=4g, an emptyDir with medium: Memory in Kubernetes, or "
    "mount -o remount,size=4g /dev/shm";

// What Open MPI takes for a rank, which is more than UCX does, and what NCCL may.
constexpr int64_t shared_bytes_per_rank = 16 * mebibyte;
constexpr int64_t shared_bytes_per_gpu = 128 * mebibyte;

struct Room {
  int64_t free = 0;
  int64_t total = 0;

  std::string text() const { return fmt::format("{} free of {}", format_bytes(free), format_bytes(total)); }
};

// Empty if the file system does not count its blocks, as one without a limit does not.
std::optional<Room> room_in(const fs::path& folder) {
  struct statvfs status{};
  if (::statvfs(folder.c_str(), &status) != 0 || status.f_blocks == 0) {
    return std::nullopt;
  }
  return Room{static_cast<int64_t>(status.f_bavail * status.f_frsize),
              static_cast<int64_t>(status.f_blocks * status.f_frsize)};
}

Diagnosis judged(Diagnosis diagnosis, bool is_fine) {
  return is_fine ? Diagnosis{diagnosis.subject, diagnosis.found} : std::move(diagnosis);
}

Diagnosis check_shared_memory(const HealthRequirements& demands) {
  const int64_t needed =
      demands.local_ranks * (demands.uses_gpus ? shared_bytes_per_gpu : shared_bytes_per_rank);
  const std::optional<Room> room = room_in(shared_folder);
  const bool is_writable = ::access(shared_folder, W_OK) == 0;
  return judged(
      {"shared memory",
       fmt::format("/dev/shm {}", !is_writable ? "cannot be written to"
                                  : room       ? "has " + room->text()
                                               : "has no limit"),
       Level::warning,
       fmt::format("The ranks here may need {} of it. {}", format_bytes(needed), shared_memory_remedy)},
      is_writable && (!room || room->free >= needed));
}

Diagnosis check_locked_memory() {
  rlimit limit{};
  ::getrlimit(RLIMIT_MEMLOCK, &limit);
  const bool is_unlimited = limit.rlim_cur == RLIM_INFINITY;
  std::error_code absent;
  const bool has_rdma = !fs::is_empty("/sys/class/infiniband", absent) && !absent;
  return judged(
      {"locked memory",
       (is_unlimited ? "unlimited" : "at most " + format_bytes(static_cast<int64_t>(limit.rlim_cur))) +
           (has_rdma ? "" : "; no InfiniBand device needs any"),
       Level::warning,
       "InfiniBand locks every buffer that it sends. Lift the limit: ulimit -l unlimited, "
       "docker run --ulimit memlock=-1, or LimitMEMLOCK=infinity for slurmd"},
      is_unlimited || !has_rdma);
}

Diagnosis check_open_files(const HealthRequirements& demands) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t needed = 256 + rlim_t{7} * demands.ranks;
  return judged({"open files", fmt::format("at most {}", format_count(static_cast<int64_t>(limit.rlim_cur))),
                 Level::warning,
                 fmt::format("A rank may need {}. Raise the limit: ulimit -n 65536, or docker run --ulimit "
                             "nofile=65536",
                             needed)},
                limit.rlim_cur >= needed);
}

Diagnosis check_memory(const HealthRequirements& demands) {
  const int64_t usable = usable_memory_bytes();
  const int64_t installed = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  const int64_t needed = demands.local_ranks * (demands.uses_gpus ? 3 * gibibyte : 256 * mebibyte);
  return judged(
      {"memory",
       format_bytes(usable) +
           (usable < installed ? ", by the cgroup's limit, of " + format_bytes(installed) : ""),
       Level::warning,
       fmt::format("The ranks here take {} before they hold any tensor. Start fewer, or ask for more: "
                   "Slurm's --mem, or docker run --memory",
                   format_bytes(needed))},
      usable >= needed);
}

Diagnosis check_quota(const HealthRequirements& demands) {
  const std::optional<double> quota = core_quota();
  return judged({"processor time",
                 quota ? fmt::format("the cgroup grants {:.3g} cores' worth", *quota) : "no cgroup limits it",
                 Level::warning,
                 "That is less than a core for each rank here, so the kernel will stall them in turn. Start "
                 "fewer, or ask for more: docker run --cpus, or limits.cpu in Kubernetes"},
                !quota || *quota >= demands.local_ranks);
}

Diagnosis check_disk(const fs::path& wanted) {
  std::error_code ignored;
  fs::path folder = fs::absolute(wanted, ignored).lexically_normal();
  while (!fs::exists(folder, ignored) && folder.has_relative_path()) {
    folder = folder.parent_path();
  }
  if (::access(folder.c_str(), W_OK) != 0 || !fs::is_directory(folder, ignored)) {
    return {"disk", folder.string() + " cannot be written to", Level::warning,
            "Put output.dir and checkpoint.dir in a folder that can"};
  }
  const std::optional<Room> room = room_in(folder);
  return judged({"disk", fmt::format("{} has {}", folder.string(), room ? room->text() : "no known limit"),
                 Level::warning, "Free some, or put output.dir and checkpoint.dir on another disk"},
                !room || room->free >= gibibyte);
}

// The first that is not ok, or else the last.
Diagnosis check_disks(const HealthRequirements& demands) {
  Diagnosis diagnosis;
  for (const fs::path& folder : demands.folders) {
    diagnosis = check_disk(folder);
    if (diagnosis.level != Level::ok) {
      break;
    }
  }
  return diagnosis;
}

}  // namespace

std::vector<Diagnosis> check_health(const HealthRequirements& demands) {
  return {check_shared_memory(demands), check_locked_memory(), check_open_files(demands),
          check_memory(demands),        check_quota(demands),  check_disks(demands)};
}

std::optional<std::string> shared_memory_shortage(int ranks) {
  const std::optional<Room> room = room_in(shared_folder);
  if (!room || room->free >= ranks * shared_bytes_per_rank) {
    return std::nullopt;
  }
  return fmt::format("/dev/shm has only {}, and the ranks of a machine talk through it. {}", room->text(),
                     shared_memory_remedy);
}

void raise_open_file_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) {
    return;
  }
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65536));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace braid
