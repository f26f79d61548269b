// Hostfiles, and the flags that filter their hosts and slots.
#pragma once

#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <vector>

namespace braid::launch {

inline constexpr int max_slots = 1024;
inline constexpr int max_hosts = 16384;
inline constexpr int64_t max_hostfile_bytes = int64_t{1} << 20;

struct Host {
  std::string name;
  int slots = 1;
  std::vector<int> devices;      ///< The slots that a filter has left, if it has named any.
  std::optional<int> component;  ///< Its component of a heterogeneous Slurm job.

  bool operator==(const Host&) const = default;
};

/// Reads DeepSpeed's and Open MPI's formats. `source` is the file's name, for errors. Like DeepSpeed, it
/// ignores text after `slots=N`, and adds a warning about it to `warnings`.
std::vector<Host> parse_hostfile(const std::string& text, const std::string& source,
                                 std::vector<std::string>* warnings = nullptr);

/// `--include` and `--exclude`, in DeepSpeed's form: "a:0,2@b" is two slots of a, and all of b.
struct HostFilter {
  std::string include;
  std::string exclude;
  std::optional<int> host_count;      ///< --num-nodes
  std::optional<int> slots_per_host;  ///< --num-gpus

  std::vector<Host> apply(const std::vector<Host>& hosts) const;
};

std::vector<Host> read_hostfile(const std::filesystem::path& file, const HostFilter& filter,
                                std::vector<std::string>* warnings = nullptr);

/// Notices edits to a hostfile, without ever waiting for the disk.
class HostfileWatch {
 public:
  HostfileWatch(std::filesystem::path file, HostFilter filter, std::vector<Host> hosts);

  /// Call it periodically. It returns the hosts when they have changed, and throws once for each bad edit. An
  /// edit counts when two reads agree, so that a half-written file removes no node.
  std::optional<std::vector<Host>> poll();

 private:
  struct Reading {
    std::vector<Host> hosts;
    std::string error;

    bool operator==(const Reading&) const = default;
  };

  std::filesystem::path file_;
  HostFilter filter_;
  Reading known_;
  Reading last_;
  std::future<Reading> next_;
};

}  // namespace braid::launch
