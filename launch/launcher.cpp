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

namespace braid::launch {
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

LaunchPolicy policy_for(const LaunchOptions& options, int host_count, bool is_local) {
  const bool has_range = options.has_range();
  LaunchPolicy policy{.min_nodes = options.min_nodes.value_or(has_range ? 1 : std::max(1, host_count)),
                      .max_nodes = options.max_nodes.value_or(has_range ? no_limit : std::max(1, host_count)),
                      .max_restarts = options.max_restarts.value_or(is_local ? 0 : default_restarts)};
  policy.wait_seconds = options.wait_seconds.value_or(policy.wait_seconds);
  policy.heartbeat_seconds = options.heartbeat_seconds.value_or(policy.heartbeat_seconds);
  policy.stuck_seconds = options.stuck_seconds.value_or(policy.stuck_seconds);
  if (policy.min_nodes > policy.max_nodes) {
    throw bad_input("--min-nodes is {}, which is more than --max-nodes, {}", policy.min_nodes,
                    policy.max_nodes);
  }
  if (host_count > 0 && policy.min_nodes > host_count) {
    throw bad_input("--min-nodes is {}, but there {} only {}", policy.min_nodes,
                    host_count == 1 ? "is" : "are", counted(host_count, "host"));
  }
  return policy;
}

// Every world size that an allowed subset of these nodes gives. Nodes that are not known yet are assumed to
// have as many slots as the last.
std::vector<int> rank_counts_for(std::vector<int> slots, const LaunchPolicy& policy) {
  if (!policy.is_elastic()) {
    return {};
  }
  const int most = policy.max_nodes == no_limit
                       ? std::max<int>(static_cast<int>(slots.size()), policy.min_nodes)
                       : std::min(policy.max_nodes, policy.min_nodes + 1024);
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
  for (int nodes = policy.min_nodes; nodes <= most; ++nodes) {
    sums.merge(sums_by_nodes[nodes]);
  }
  return {sums.begin(), sums.end()};
}

AgentConfig common_agent_config(const LaunchOptions& options, const std::vector<Host>& hosts, bool is_local) {
  AgentConfig config{.command = options.command,
                     .variables = chosen_variables(options.variables),
                     .slots = options.ranks.value_or(1),
                     .is_on_terminal = ::tcgetpgrp(STDOUT_FILENO) > 0,
                     .history = {policy_for(options, static_cast<int>(hosts.size()), is_local)},
                     .rendezvous = options.rendezvous == "embedded" ? "" : options.rendezvous};
  std::vector<int> slots(std::max<size_t>(1, hosts.size()), config.slots);
  std::ranges::transform(hosts, slots.begin(), &Host::slots);
  config.rank_counts = rank_counts_for(slots, config.history.policy);
  if (!config.rendezvous.empty()) {
    parse_etcd_url(config.rendezvous);
  }
  const int port =
      options.master_port.value_or(takes_hosts_from_slurm(options) ? slurm_port() : default_port);
  if (!is_local) {
    config.node.endpoint.port = port;
  }
  if (!options.master_address.empty()) {
    config.seeds = {{options.master_address, port}};
  }
  config.hosts = nodes_of(hosts, port);
  return config;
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

int own_node_rank(const std::vector<Host>& hosts, const LaunchOptions& options) {
  std::optional<int64_t> node_rank = options.node_rank;
  if (!node_rank && is_slurm_task()) {
    std::vector<std::string> names(hosts.size());
    std::ranges::transform(hosts, names.begin(), &Host::name);
    node_rank = own_slurm_node(names);
  }
  if (node_rank.value_or(0) >= std::ssize(hosts)) {
    throw bad_input("--node-rank is {}, but with {} it must be from 0 to {}", node_rank.value_or(0),
                    counted(std::ssize(hosts), "host"), hosts.size() - 1);
  }
  const auto own = std::ranges::find_if(hosts, names_this_machine, &Host::name);
  if (!node_rank && own == hosts.end()) {
    throw bad_input("--no-ssh needs --node-rank, as this machine's name is not among the hosts");
  }
  return static_cast<int>(node_rank.value_or(own - hosts.begin()));
}

int launch_on_hosts(const LaunchOptions& options) {
  refuse_flags({{"-n", options.ranks && options.hostfile}, {"--address", !options.address.empty()}},
               "does not go with a list of hosts, which already determines it");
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
  AgentConfig config = common_agent_config(options, hosts, /*is_local=*/false);
  std::optional<HostfileWatch> edits;
  if (options.hostfile && std::filesystem::is_regular_file(*options.hostfile)) {
    edits.emplace(*options.hostfile, options.filter, hosts);
  }

  if (options.runs_on_every_node()) {
    if (is_one_of_many_tasks() &&
        environment_variable("SLURM_STEP_NUM_TASKS") != environment_variable("SLURM_STEP_NUM_NODES") &&
        !options.node_rank) {
      throw bad_input(
          "srun has started several tasks on a node, which needs only one agent; add --ntasks-per-node=1, or "
          "run `srun braid train`");
    }
    const int node_rank = own_node_rank(hosts, options);
    config.node = config.hosts[node_rank];
    config.slots = hosts[node_rank].slots;
    config.devices = hosts[node_rank].devices;
    config.token = required_token();
    return run_agent(config, std::move(edits));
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
  config.directory = std::filesystem::current_path();
  // Others can join an elastic job only if they can learn its token.
  const bool needs_known_token = environment_variable(token_variable) || remote_shell.uses_srun;
  config.token = needs_known_token                    ? required_token()
                 : config.history.policy.is_elastic() ? user_secret().text
                                                      : new_secret();
  return run_console(config, hosts, remote_shell, std::move(edits));
}

// Without a hostfile, DeepSpeed's filters know this machine as localhost.
Host own_host(const LaunchOptions& options) {
  const HostFilter& filter = options.filter;
  if (filter.include.empty() && filter.exclude.empty()) {
    return {"localhost", options.ranks.value_or(filter.slots_per_host.value_or(std::max(1, options.gpus)))};
  }
  // A machine without GPUs has as many slots as the user names.
  const bool names_slots = filter.include.find(':') != std::string::npos;
  const int slots = options.ranks.value_or(options.gpus > 0 ? options.gpus : names_slots ? max_slots : 1);
  HostFilter own = filter;
  own.host_count.reset();
  return own.apply({{"localhost", slots}}).front();
}

AgentConfig agent_config_for(const Host& own, LaunchOptions options, bool is_local) {
  options.ranks = own.slots;
  AgentConfig config = common_agent_config(options, {}, is_local);
  config.devices = own.devices;
  return config;
}

int launch_on_this_machine(const LaunchOptions& options) {
  refuse_flags({{"--min-nodes", options.min_nodes.has_value()},
                {"--max-nodes", options.max_nodes.has_value()},
                {"--elastic-training", options.is_elastic},
                {"--no-ssh", options.without_ssh},
                {"--node-rank", options.node_rank > 0},
                {"--num-nodes", options.filter.host_count > 1},
                {"--address", !options.address.empty()}},
               "needs --hostfile or --master-addr");
  const HostFilter& filter = options.filter;
  if (!options.ranks && !options.uses_deepspeed_flags && filter.include.empty() && filter.exclude.empty()) {
    throw bad_input("-n is required, or else --hostfile or --master-addr, before the command; see --help");
  }
  return run_agent(agent_config_for(own_host(options), options, /*is_local=*/true));
}

// A Kubernetes pod's name does not resolve until the pod runs.
std::string await_name(const std::string& host, double seconds) {
  bool has_notified = false;
  for (const Stopwatch waited;; std::this_thread::sleep_for(std::chrono::milliseconds(500))) {
    try {
      return externally_visible_address(host);
    } catch (const Error& error) {
      if (waited.seconds() > seconds) {
        throw;
      }
      if (std::exchange(has_notified, true)) {
        continue;
      }
      tell_user(fmt::format("waiting for up to {}: {}", format_clock(seconds), error.what()));
    }
  }
}

// The node with rank 0 is the master, and creates the job. With etcd, any node that knows the job's size may.
int launch_by_address(const LaunchOptions& options, const Host& own) {
  AgentConfig config = agent_config_for(own, options, /*is_local=*/false);
  const bool is_master = options.node_rank == 0 && !options.master_address.empty();
  const bool has_range = options.has_range();
  if (is_master && !has_range) {
    throw bad_input("without a hostfile, the node with --node-rank 0 needs --min-nodes and --max-nodes");
  }
  config.token = required_token();
  const std::string contact =
      await_name(!options.master_address.empty() ? options.master_address
                                                 : parse_etcd_url(config.rendezvous).servers.front().host,
                 config.history.policy.wait_seconds);
  for (Endpoint& seed : config.seeds) {
    seed.host = contact;
  }
  Node& node = config.node;
  node.endpoint.host = !options.address.empty() ? options.address
                       : is_master              ? contact
                                                : outgoing_interface(contact).address;
  // Others can join through a node only if they know its port, so a node prefers --master-port. At the
  // master's address, that port is reserved for the master.
  config.may_change_port = !is_master;
  if (!is_master && !options.master_address.empty() &&
      (options.address.empty() ? is_own_address(contact) : options.address == contact)) {
    node.endpoint.port = 0;
  }
  node.name = environment_variable("BRAID_NODE") || options.address.empty() ? node_name() : options.address;
  node.node_rank = options.node_rank.value_or(no_limit);
  config.may_create_job = is_master || (has_range && !config.rendezvous.empty());
  return run_agent(config);
}

}  // namespace

// DeepSpeed's users pass a master address even for a job on one machine.
bool LaunchOptions::uses_master_address() const {
  const bool is_alone = uses_deepspeed_flags && !ranks && address.empty() && !has_range() && !without_ssh &&
                        !node_rank && filter.host_count.value_or(1) == 1;
  return !hostfile && !master_address.empty() && !(is_alone && names_this_machine(master_address));
}

bool LaunchOptions::runs_on_every_node() const {
  return without_ssh || uses_master_address() || (takes_hosts_from_slurm(*this) && is_slurm_task());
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
  if (!has_etcd && !options.uses_master_address()) {
    return launch_on_this_machine(options);
  }
  LaunchOptions sized = options;
  if (!options.has_range()) {
    sized.min_nodes = sized.max_nodes = options.filter.host_count;
  }
  return launch_by_address(sized, own_host(options));
}

int launch_locally(int ranks, const std::vector<std::string>& arguments) {
  prepare_process();
  return run_agent(common_agent_config({.command = arguments, .ranks = ranks}, {}, /*is_local=*/true));
}

int serve_as_agent(const std::string& wanted_version) {
  if (wanted_version != protocol_version()) {
    throw bad_input("this node runs Braid version {}, and the job needs {}", protocol_version(),
                    wanted_version);
  }
  prepare_process();
  return run_agent_for_console();
}

}  // namespace braid::launch
