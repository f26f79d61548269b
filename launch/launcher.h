// `braid launch`: turns its flags into an agent on this node, or a console that starts an agent on each host.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/hosts/hostfile.h"

namespace braid::launch {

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

  /// Given a DeepSpeed flag or config, -n is optional, and defaults to one rank for each of the `gpus`.
  bool uses_deepspeed_flags = false;
  int gpus = 0;

  bool has_range() const { return is_elastic || min_nodes || max_nodes; }
  bool uses_master_address() const;
  /// Whether the user runs this command on every node, so that it starts nothing remotely.
  bool runs_on_every_node() const;
};

/// Runs the command to its end, and returns the exit status. If it fails, this throws the first cause. No
/// worker outlives its agent.
int launch(const LaunchOptions& options);

/// Runs `ranks` copies of this program on this machine with `arguments`.
int launch_locally(int ranks, const std::vector<std::string>& arguments);

/// `braid agent`, which a console runs on each host through ssh or srun.
int serve_as_agent(const std::string& wanted_version);

}  // namespace braid::launch
