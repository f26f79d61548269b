// The flags of `braid launch`.
#pragma once

#include <CLI/CLI.hpp>

#include "kernels/device.h"
#include "launch/launcher.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {

// CLI11 would read the leading zeros of a pod's number as octal.
inline CLI::Option* add_number(CLI::App& command, const char* name, std::optional<int>& value, int least,
                               int most, const char* help) {
  const auto take = [=, &value](const std::string& text) {
    const int64_t number = parse_integer(text).value_or(-1);
    if (number < least || number > most) {
      throw CLI::ValidationError(split_at(name, ",").front(),
                                 fmt::format("Value {} not in range {} to {}", text, least, most));
    }
    value = static_cast<int>(number);
  };
  return command.add_option_function<std::string>(name, take, help)->type_name("N");
}

/// Those that say how to reach the nodes.
inline void add_host_flags(CLI::App& command, LaunchOptions& options) {
  command.add_option("-H,--hostfile", options.hostfile, "The nodes, one to a line: node-1 slots=4")
      ->type_name("FILE");
  command.add_option("--ssh-command", options.ssh_command, "What to run for ssh, such as \"ssh -p 2222\"")
      ->type_name("COMMAND");
  add_number(command, "--ssh-port", options.ssh_port, 1, 65535,
             "The port that the hosts' ssh servers listen on");
  add_number(command, "--master-port", options.master_port, 1, 65535,
             "The port that the nodes listen on (default: 29500)");
}

inline void add_launch_flags(CLI::App& command, LaunchOptions& options) {
  const auto add_time = [&](const char* name, std::optional<double>& seconds, const char* help) {
    const auto take = [=, &seconds](const std::string& text) {
      seconds = parse_duration(text);
      if (seconds.value_or(0) < 1) {
        throw CLI::ValidationError(name, text + " is not a time of 1s or more, such as 30s or 10m");
      }
    };
    return command.add_option_function<std::string>(name, take, help)->type_name("TIME");
  };
  constexpr int most_nodes = 100000;

  CLI::Option* ranks =
      add_number(command, "-n", options.ranks, 1, most_slots, "The number of ranks on this machine");
  add_host_flags(command, options);
  CLI::Option* include =
      command.add_option("-i,--include", options.filter.include, "Use only these: node-1:0,2@node-2")
          ->type_name("HOSTS");
  CLI::Option* exclude = command.add_option("-e,--exclude", options.filter.exclude, "Use all but these")
                             ->type_name("HOSTS")
                             ->excludes(include);
  add_number(command, "--num-nodes", options.filter.host_count, 1, most_nodes,
             "Use only the first so many hosts")
      ->excludes(include, exclude);
  add_number(command, "--num-gpus,--num-accelerators", options.filter.slots_per_host, 1, most_slots,
             "The number of ranks on each host")
      ->excludes(ranks, include, exclude);
  command
      .add_option("--env", options.variables,
                  "Give the workers a variable, besides NCCL_* and UCX_*; may be repeated")
      ->type_name("NAME[=VALUE]")
      ->allow_extra_args(false);
  command.add_flag("--no-ssh", options.without_ssh,
                   "Start only this node; run the same on each, with BRAID_JOB_TOKEN set");
  add_number(command, "--node-rank", options.node_rank, 0, most_nodes,
             "This node's place among the hosts, from 0");
  command
      .add_option("--master-addr", options.master_address,
                  "A node to ask first; without a hostfile, join the job there")
      ->type_name("HOST");
  command.add_option("--address", options.address, "This node's address, if it is in no hostfile")
      ->type_name("HOST");
  command.add_option("--rendezvous", options.rendezvous, "embedded (the default), or etcd://HOST:PORT/JOB")
      ->type_name("URL");

  command.add_flag("--elastic-training", options.is_elastic,
                   "Train on whichever hosts are up; a range of nodes implies it");
  add_number(command, "--min-nodes,--min-elastic-nodes", options.min_nodes, 1, most_nodes,
             "Train on as few as this");
  add_number(command, "--max-nodes,--max-elastic-nodes", options.max_nodes, 1, most_nodes,
             "Train on at most so many, and keep the rest as spares");
  add_number(command, "--max-restarts", options.max_restarts, 0, 1000000,
             "After failures; lost nodes do not count (default: 5, or 0 with only -n)");
  add_time("--wait-timeout", options.wait_seconds, "How long to wait for enough nodes (default: 10m)");
  add_time("--heartbeat-timeout", options.heartbeat_seconds,
           "The silence after which a node is lost (default: 3s)");
  add_time("--stuck-timeout", options.stuck_seconds,
           "The idleness after which a rank is stuck (default: 60s)");
  // DeepSpeed's, for things that Braid never does, or always does.
  command.add_flag("--no-ssh-check,--no-local-rank,--no-python,--force-multi,--bind-cores-to-rank")
      ->group("");
}

/// Fills in what is no one flag's value.
inline void complete(LaunchOptions& options, const CLI::App& parsed) {
  options.command = parsed.remaining();
  const auto is_deepspeeds = [](const std::string& word) { return word.starts_with("--deepspeed"); };
  options.speaks_deepspeed = options.filter.host_count || options.filter.slots_per_host ||
                             std::ranges::any_of(options.command, is_deepspeeds);
  const bool has_filter = !options.filter.include.empty() || !options.filter.exclude.empty();
  if (!options.hostfile && !options.ranks && !options.filter.slots_per_host &&
      (options.speaks_deepspeed || has_filter)) {
    options.gpus = static_cast<int>(visible_gpus().uuids.size());
  }
}

}  // namespace braid
