// `braid launch`: from its flags to an agent on this node, or a console that starts one on each.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/hosts/hostfile.h"

namespace braid {

/// docs/launching.md explains each.
struct LaunchOptions {
  std::vector<std::string> command;
  std::optional<int> ranks;
  std::optional<std::filesystem::path> hostfile;
  HostFilter filter;
  std::vector<std::string> variables;

  bool is_elastic = false;
  std::optional<int> min_nodes;
  std::optional<int> max_nodes;
  std::optional<int> max_restarts;
  std::optional<double> wait_seconds;
  std::optional<double> heartbeat_seconds;
  std::optional<double> stuck_seconds;

  bool without_ssh = false;
  std::string ssh_command;
  std::optional<int> ssh_port;
  std::optional<int> node_rank;
  std::string master_address;
  std::optional<int> master_port;
  std::string address;
  std::string rendezvous;

  /// With a flag or a config of DeepSpeed's, a machine needs no -n: it has a rank for each of its `gpus`.
  bool speaks_deepspeed = false;
  int gpus = 0;

  bool has_range() const { return is_elastic || min_nodes || max_nodes; }
  bool meets_by_address() const;
  /// Whether it is meant to be run on every node, and so starts nothing on any other.
  bool is_for_one_of_many() const;
};

/// Runs the command to its end, and returns the exit status. If it fails, this throws the first cause. No
/// worker outlives its agent.
int launch(const LaunchOptions& options);

/// Runs `ranks` copies of this program on this machine with `arguments`.
int launch_locally(int ranks, const std::vector<std::string>& arguments);

/// The far end of a console's ssh or srun.
int serve_as_agent(const std::string& wanted_version);

}  // namespace braid
