// braid launch
#include "cli/commands.h"
#include "cli/flags.h"
#include "kernels/device.h"
#include "launch/worker/rank.h"
#include "support/units.h"

namespace braid::cli {
namespace {

void add_launch_flags(CLI::App& command, launch::LaunchOptions& options) {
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
      add_number(command, "-n", options.ranks, 1, launch::max_slots, "The number of ranks on this machine");
  add_host_flags(command, options);
  CLI::Option* include =
      command.add_option("-i,--include", options.filter.include, "Use only these: node-1:0,2@node-2")
          ->type_name("HOSTS");
  CLI::Option* exclude = command.add_option("-e,--exclude", options.filter.exclude, "Use all but these")
                             ->type_name("HOSTS")
                             ->excludes(include);
  add_number(command, "--num-nodes", options.filter.host_count, 1, most_nodes, "Use only the first N hosts")
      ->excludes(include, exclude);
  add_number(command, "--num-gpus,--num-accelerators", options.filter.slots_per_host, 1, launch::max_slots,
             "The number of ranks on each host")
      ->excludes(ranks, include, exclude);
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
             "Train on as few as N nodes");
  add_number(command, "--max-nodes,--max-elastic-nodes", options.max_nodes, 1, most_nodes,
             "Train on at most N nodes, and keep the rest as spares");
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

// Fills in what follows from several flags.
void complete_options(launch::LaunchOptions& options, const CLI::App& parsed) {
  options.command = parsed.remaining();
  const auto is_deepspeeds = [](const std::string& word) { return word.starts_with("--deepspeed"); };
  options.uses_deepspeed_flags = options.filter.host_count || options.filter.slots_per_host ||
                                 std::ranges::any_of(options.command, is_deepspeeds);
  const bool has_filter = !options.filter.include.empty() || !options.filter.exclude.empty();
  if (!options.hostfile && !options.ranks && !options.filter.slots_per_host &&
      (options.uses_deepspeed_flags || has_filter)) {
    options.gpus = static_cast<int>(kernels::visible_gpus().uuids.size());
  }
}

}  // namespace

Command launch_command(CLI::App& command) {
  const auto options = std::make_shared<launch::LaunchOptions>();
  add_launch_flags(command, *options);
  command.prefix_command()->footer(
      "Examples: braid launch -n 2 train job.toml\n"
      "braid launch --hostfile hosts --min-nodes 1 --max-nodes 4 train job.toml");
  // The words after its own flags are a command for its workers, not one more for this process.
  command.preparse_callback([&command](size_t /*words*/) { command.get_parent()->require_subcommand(1, 1); });
  return [options, &command](const Words& /*words*/) {
    if (command.remaining().empty()) {
      return refuse_command_line("A command to launch, such as `train job.toml`, is required; see --help");
    }
    complete_options(*options, command);
    if (const launch::Launch outer = launch::detect_launch();
        outer.world > 1 && (outer.kind == launch::Launch::Kind::braid || !options->runs_on_every_node())) {
      return refuse_command_line(fmt::format(
          "{} has already started {} ranks, and each would launch its own copy of the job; use one launcher",
          outer.name, outer.world));
    }
    const int status = launch::launch(*options);
    return options->command.front() == "train" ? status : with_output_checked(status);
  };
}

// `braid launch` runs this on each host, and hides it from the help.
Command agent_command(CLI::App& command) {
  const auto wanted_version = std::make_shared<std::string>();
  command.group("")->add_option("version", *wanted_version)->required();
  return [wanted_version](const Words& /*words*/) { return launch::serve_as_agent(*wanted_version); };
}

}  // namespace braid::cli
