#include "launch/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "launch/agent/environment.h"
#include "launch/agent/run_agent.h"
#include "launch/console/console.h"
#include "launch/hosts/slurm.h"
#include "launch/net/token.h"
#include "launch/rendezvous/backend.h"
#include "support/health.h"
#include "support/machine.h"
#include "support/stopwatch.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"
#include "support/version.h"

namespace braid {
namespace {

constexpr int default_port = 29500;
constexpr int default_restarts = 5;

void prepare_process() {
  if (environment_variable(early_start_variable)) {
    ::unsetenv(memory_hooks_variable);
  }
  ::unsetenv(early_start_variable);
  std::signal(SIGHUP, SIG_IGN);  // A job outlives its terminal. The workers inherit this.
  raise_open_file_limit();
}

bool is_one_of_many_tasks() {
  return is_slurm_task() && environment_variable("SLURM_STEP_NUM_TASKS").value_or("1") != "1";
}

// Inside an allocation, -n or --num-gpus alone still means this machine.
bool takes_hosts_from_slurm(const LaunchOptions& options) {
  const HostFilter& filter = options.filter;
  const bool counts_own_ranks = options.ranks || (filter.slots_per_host && !filter.host_count) ||
                                (filter.include + filter.exclude).starts_with("localhost");
  return is_in_slurm_allocation() && !options.hostfile && options.master_address.empty() &&
         (!counts_own_ranks || options.has_range() || options.without_ssh ||
          (is_one_of_many_tasks() && slurm_hosts().size() > 1));
}

Rules rules_for(const LaunchOptions& options, int host_count, bool is_local) {
  const bool has_range = options.has_range();
  Rules rules{.min_nodes = options.min_nodes.value_or(has_range ? 1 : std::max(1, host_count)),
              .max_nodes = options.max_nodes.value_or(has_range ? no_limit : std::max(1, host_count)),
              .max_restarts = options.max_restarts.value_or(is_local ? 0 : default_restarts)};
  rules.wait_seconds = options.wait_seconds.value_or(rules.wait_seconds);
  rules.heartbeat_seconds = options.heartbeat_seconds.value_or(rules.heartbeat_seconds);
  rules.stuck_seconds = options.stuck_seconds.value_or(rules.stuck_seconds);
  if (rules.min_nodes > rules.max_nodes) {
    throw bad_input("--min-nodes is {}, which is more than --max-nodes, {}", rules.min_nodes,
                    rules.max_nodes);
  }
  if (host_count > 0 && rules.min_nodes > host_count) {
    throw bad_input("--min-nodes is {}, but there {} only {}", rules.min_nodes,
                    host_count == 1 ? "is" : "are", counted(host_count, "host"));
  }
  return rules;
}

// The ranks that any allowed choice of these nodes has. Those still unknown are taken to be like the last.
std::vector<int> rank_counts_for(std::vector<int> slots, const Rules& rules) {
  if (!rules.is_elastic()) {
    return {};
  }
  const int most = rules.max_nodes == no_limit
                       ? std::max<int>(static_cast<int>(slots.size()), rules.min_nodes)
                       : std::min(rules.max_nodes, rules.min_nodes + 1024);
  slots.resize(std::max<size_t>(slots.size(), most), slots.back());
  std::vector<std::set<int>> sums_by_nodes(most + 1);
  sums_by_nodes[0] = {0};
  for (const int count : slots) {
    for (int nodes = most; nodes > 0; --nodes) {
      for (const int sum : sums_by_nodes[nodes - 1]) {
        sums_by_nodes[nodes].insert(sum + count);
      }
    }
  }
  std::set<int> sums;
  for (int nodes = rules.min_nodes; nodes <= most; ++nodes) {
    sums.merge(sums_by_nodes[nodes]);
  }
  return {sums.begin(), sums.end()};
}

Assignment common_assignment(const LaunchOptions& options, const std::vector<Host>& hosts, bool is_local) {
  Assignment assignment{.command = options.command,
                        .variables = chosen_variables(options.variables),
                        .slots = options.ranks.value_or(1),
                        .is_on_terminal = ::tcgetpgrp(STDOUT_FILENO) > 0,
                        .history = {rules_for(options, static_cast<int>(hosts.size()), is_local)},
                        .rendezvous = options.rendezvous == "embedded" ? "" : options.rendezvous};
  std::vector<int> slots(std::max<size_t>(1, hosts.size()), assignment.slots);
  std::ranges::transform(hosts, slots.begin(), &Host::slots);
  assignment.rank_counts = rank_counts_for(slots, assignment.history.rules);
  if (!assignment.rendezvous.empty()) {
    parse_etcd_url(assignment.rendezvous);
  }
  const int port =
      options.master_port.value_or(takes_hosts_from_slurm(options) ? slurm_port() : default_port);
  if (!is_local) {
    assignment.node.endpoint.port = port;
  }
  if (!options.master_address.empty()) {
    assignment.seeds = {{options.master_address, port}};
  }
  assignment.hosts = roster_of(hosts, port);
  return assignment;
}

std::string required_token() {
  if (const auto token = environment_variable(token_variable)) {
    return *token;
  }
  if (is_in_slurm_allocation()) {
    return slurm_token();
  }
  throw bad_input(
      "{0} is not set. Give every node of the job the same secret in it; for example, make one with "
      "`openssl rand -hex 32`",
      token_variable);
}

void refuse_flags(std::initializer_list<std::pair<const char*, bool>> flags, const char* why) {
  for (const auto& [flag, is_given] : flags) {
    if (is_given) {
      throw bad_input("{} {}; see --help", flag, why);
    }
  }
}

int seat_among(const std::vector<Host>& hosts, const LaunchOptions& options) {
  std::optional<int64_t> seat = options.node_rank;
  if (!seat && is_slurm_task()) {
    std::vector<std::string> names(hosts.size());
    std::ranges::transform(hosts, names.begin(), &Host::name);
    seat = own_slurm_node(names);
  }
  if (seat.value_or(0) >= std::ssize(hosts)) {
    throw bad_input("--node-rank is {}, but with {} it must be from 0 to {}", seat.value_or(0),
                    counted(std::ssize(hosts), "host"), hosts.size() - 1);
  }
  const auto own = std::ranges::find_if(hosts, names_this_machine, &Host::name);
  if (!seat && own == hosts.end()) {
    throw bad_input("--no-ssh needs --node-rank, as this machine's name is not among the hosts");
  }
  return static_cast<int>(seat.value_or(own - hosts.begin()));
}

int launch_on_hosts(const LaunchOptions& options) {
  refuse_flags({{"-n", options.ranks && options.hostfile}, {"--address", !options.address.empty()}},
               "does not go with a list of hosts, which says that itself");
  std::vector<std::string> warnings;
  std::vector<Host> hosts =
      options.hostfile ? read_hostfile(*options.hostfile, options.filter, &warnings) : slurm_hosts();
  for (const std::string& warning : warnings) {
    tell_user("warning: " + warning);
  }
  if (!options.hostfile) {
    for (Host& host : hosts) {
      host.slots = options.ranks.value_or(options.filter.slots_per_host.value_or(host.slots));
    }
    const size_t allocated = hosts.size();
    hosts = options.filter.apply(hosts);
    if (hosts.size() < allocated && is_slurm_task()) {
      throw bad_input(
          "srun has already started an agent on each node; leave nodes out with srun's own --exclude");
    }
  }
  Assignment assignment = common_assignment(options, hosts, /*is_local=*/false);
  std::optional<HostfileWatch> edits;
  if (options.hostfile && std::filesystem::is_regular_file(*options.hostfile)) {
    edits.emplace(*options.hostfile, options.filter, hosts);
  }

  if (options.is_for_one_of_many()) {
    if (is_one_of_many_tasks() &&
        environment_variable("SLURM_STEP_NUM_TASKS") != environment_variable("SLURM_STEP_NUM_NODES") &&
        !options.node_rank) {
      throw bad_input(
          "srun has started several tasks on a node, which needs only one agent; add --ntasks-per-node=1, or "
          "run `srun braid train`");
    }
    const int seat = seat_among(hosts, options);
    assignment.node = assignment.hosts[seat];
    assignment.slots = hosts[seat].slots;
    assignment.devices = hosts[seat].devices;
    assignment.token = required_token();
    return serve_user(assignment, std::move(edits));
  }
  refuse_flags({{"--node-rank", options.node_rank.has_value()}}, "needs --no-ssh");
  RemoteShell remote_shell{.uses_srun = !options.hostfile};
  if (!options.ssh_command.empty()) {
    remote_shell.ssh = split_at(options.ssh_command, " ");
  }
  std::erase(remote_shell.ssh, "");
  for (const Host& host : hosts) {
    if (host.component) {
      remote_shell.components[host.name] = *host.component;
    }
  }
  if (options.ssh_port && !remote_shell.ssh.empty()) {
    remote_shell.ssh.insert(remote_shell.ssh.end(), {"-p", std::to_string(*options.ssh_port)});
  }
  if (!remote_shell.uses_srun && !std::ranges::all_of(hosts, names_this_machine, &Host::name) &&
      (remote_shell.ssh.empty() || !is_runnable(remote_shell.ssh.front()))) {
    throw bad_input("cannot run {:?} to reach the hosts; install it, or give --ssh-command or --no-ssh",
                    remote_shell.ssh.empty() ? "" : remote_shell.ssh.front());
  }
  assignment.directory = std::filesystem::current_path();
  // Others can join an elastic job only if they can learn its token.
  const bool needs_known_token = environment_variable(token_variable) || remote_shell.uses_srun;
  assignment.token = needs_known_token                       ? required_token()
                     : assignment.history.rules.is_elastic() ? user_secret().text
                                                             : new_secret();
  return run_console(assignment, hosts, remote_shell, std::move(edits));
}

// Without a hostfile, DeepSpeed's filters know this machine as localhost.
Host own_host(const LaunchOptions& options) {
  const HostFilter& filter = options.filter;
  if (filter.include.empty() && filter.exclude.empty()) {
    return {"localhost", options.ranks.value_or(filter.slots_per_host.value_or(std::max(1, options.gpus)))};
  }
  // A machine without GPUs has as many slots as the user names.
  const bool names_slots = filter.include.find(':') != std::string::npos;
  const int slots = options.ranks.value_or(options.gpus > 0 ? options.gpus : names_slots ? most_slots : 1);
  HostFilter own = filter;
  own.host_count.reset();
  return own.apply({{"localhost", slots}}).front();
}

Assignment assignment_for(const Host& own, LaunchOptions options, bool is_local) {
  options.ranks = own.slots;
  Assignment assignment = common_assignment(options, {}, is_local);
  assignment.devices = own.devices;
  return assignment;
}

int launch_here(const LaunchOptions& options) {
  refuse_flags({{"--min-nodes", options.min_nodes.has_value()},
                {"--max-nodes", options.max_nodes.has_value()},
                {"--elastic-training", options.is_elastic},
                {"--no-ssh", options.without_ssh},
                {"--node-rank", options.node_rank > 0},
                {"--num-nodes", options.filter.host_count > 1},
                {"--address", !options.address.empty()}},
               "needs --hostfile or --master-addr");
  const HostFilter& filter = options.filter;
  if (!options.ranks && !options.speaks_deepspeed && filter.include.empty() && filter.exclude.empty()) {
    throw bad_input("-n is required, or else --hostfile or --master-addr, before the command; see --help");
  }
  return serve_user(assignment_for(own_host(options), options, /*is_local=*/true));
}

// A pod's name is not known until it runs.
std::string await_name(const std::string& host, double seconds) {
  bool has_told = false;
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(500))) {
    try {
      return as_others_know(host);
    } catch (const Error& error) {
      if (waited.seconds() > seconds) {
        throw;
      }
      if (std::exchange(has_told, true)) {
        continue;
      }
      tell_user(fmt::format("waiting for up to {}: {}", format_clock(seconds), error.what()));
    }
  }
}

// The node with rank 0 is the master, and founds the job. With etcd, any node that knows the job's size may.
int launch_by_address(const LaunchOptions& options, const Host& own) {
  Assignment assignment = assignment_for(own, options, /*is_local=*/false);
  const bool is_master = options.node_rank == 0 && !options.master_address.empty();
  const bool has_range = options.has_range();
  if (is_master && !has_range) {
    throw bad_input("without a hostfile, the node with --node-rank 0 needs --min-nodes and --max-nodes");
  }
  assignment.token = required_token();
  const std::string contact =
      await_name(!options.master_address.empty() ? options.master_address
                                                 : parse_etcd_url(assignment.rendezvous).servers.front().host,
                 assignment.history.rules.wait_seconds);
  for (Endpoint& seed : assignment.seeds) {
    seed.host = contact;
  }
  Node& node = assignment.node;
  node.endpoint.host = !options.address.empty() ? options.address
                       : is_master              ? contact
                                                : interface_towards(contact).address;
  // Others can join through a node only if they know its port, but the master's own address is the master's.
  assignment.may_change_port = !is_master;
  if (!is_master && !options.master_address.empty() &&
      (options.address.empty() ? is_own_address(contact) : options.address == contact)) {
    node.endpoint.port = 0;
  }
  node.name = environment_variable("BRAID_NODE") || options.address.empty() ? node_name() : options.address;
  node.seat = options.node_rank.value_or(no_limit);
  assignment.may_found = is_master || (has_range && !assignment.rendezvous.empty());
  return serve_user(assignment);
}

}  // namespace

// DeepSpeed's users give a job on one machine a master address too.
bool LaunchOptions::meets_by_address() const {
  const bool is_alone = speaks_deepspeed && !ranks && address.empty() && !has_range() && !without_ssh &&
                        !node_rank && filter.host_count.value_or(1) == 1;
  return !hostfile && !master_address.empty() && !(is_alone && names_this_machine(master_address));
}

bool LaunchOptions::is_for_one_of_many() const {
  return without_ssh || meets_by_address() || (takes_hosts_from_slurm(*this) && is_slurm_task());
}

int launch(const LaunchOptions& options) {
  prepare_process();
  if (const std::string& first = options.command.front(); first.starts_with('-')) {
    throw bad_input("launch has no flag {}; see `braid launch --help`", first);
  }
  if (options.hostfile || takes_hosts_from_slurm(options)) {
    return launch_on_hosts(options);
  }
  refuse_flags(
      {{"--ssh-command", !options.ssh_command.empty()}, {"--ssh-port", options.ssh_port.has_value()}},
      "needs --hostfile");
  const bool has_etcd = !options.rendezvous.empty() && options.rendezvous != "embedded";
  if (!has_etcd && !options.meets_by_address()) {
    return launch_here(options);
  }
  LaunchOptions sized = options;
  if (!options.has_range()) {
    sized.min_nodes = sized.max_nodes = options.filter.host_count;
  }
  return launch_by_address(sized, own_host(options));
}

int launch_locally(int ranks, const std::vector<std::string>& arguments) {
  prepare_process();
  return serve_user(common_assignment({.command = arguments, .ranks = ranks}, {}, /*is_local=*/true));
}

int serve_as_agent(const std::string& wanted_version) {
  if (wanted_version != protocol_version()) {
    throw bad_input("this node runs Braid version {}, and the job needs {}", protocol_version(),
                    wanted_version);
  }
  prepare_process();
  return serve_console();
}

}  // namespace braid
