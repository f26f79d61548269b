#include "launch/agent/agent.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <csignal>

#include "launch/agent/environment.h"
#include "launch/net/codec.h"
#include "launch/net/token.h"
#include "support/machine.h"
#include "support/nccl_settings.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid::launch {
namespace {

constexpr int max_standby_failures = 5;
// Standby workers start after a delay, so that they do not compete with the first steps for the CPUs.
constexpr double standby_delay_seconds = 0.5;

Interface find_interface(const AgentConfig& config) {
  if (config.is_local()) {
    return {};
  }
  const std::string& own = config.node.endpoint.host;
  for (const Node& host : config.hosts) {
    if (host.endpoint.host != own) {
      return interface_of(own, host.endpoint.host);
    }
  }
  return interface_of(own);
}

Rendezvous::Setup setup_for(const AgentConfig& config, const Interface& interface) {
  Node node = config.node;
  node.id = random_id();
  return {.node = node,
          .address = interface.address,
          .token = config.token,
          .url = config.rendezvous,
          .hosts = config.hosts,
          .seeds = config.seeds,
          .history = config.history,
          .may_create_job = config.may_create_job,
          .may_change_port = config.may_change_port};
}

// The slots of --include and --exclude index the GPUs that are already visible.
std::string visible_devices(const std::vector<int>& slots) {
  const auto allowed = environment_variable("CUDA_VISIBLE_DEVICES");
  const std::vector<std::string> names = split_at(allowed.value_or(""), ",");
  std::vector<std::string> chosen;
  for (const int slot : slots) {
    if (!allowed) {
      chosen.push_back(std::to_string(slot));
    }
    if (allowed && slot < std::ssize(names)) {
      chosen.push_back(names[slot]);
    }
  }
  return fmt::to_string(fmt::join(chosen, ","));
}

Process::Spec worker_spec_for(const AgentConfig& config, const Interface& interface) {
  Process::Spec spec{{own_program()}, {config.variables.begin(), config.variables.end()}};
  spec.command.insert(spec.command.end(), config.command.begin(), config.command.end());
  Variables& variables = spec.variables;
  const auto is_set = [&](const char* name) {
    return variables.contains(name) || environment_variable(name);
  };
  const auto suggest = [&](const char* name, const std::string& value) {
    if (!is_set(name)) {
      variables[name] = value;
    }
  };
  // By default NCCL chooses its own interface. The "=" asks for an exact name instead of a prefix.
  const auto conf_file = variables.contains("NCCL_CONF_FILE") ? variables["NCCL_CONF_FILE"]
                                                              : environment_variable("NCCL_CONF_FILE");
  if (!nccl_file_setting("NCCL_SOCKET_IFNAME", conf_file)) {
    suggest("NCCL_SOCKET_IFNAME", config.is_local() ? "lo" : "=" + interface.name);
  }
  suggest("UCX_LOG_FILE", "stderr");
  suggest("UCX_DEBUG_SIGNO", "0");  // Otherwise SIGHUP from a closed terminal turns on UCX's debug output.
  if (!is_set("UCX_TLS")) {
    suggest(memory_hooks_variable, "no");
  }
  variables[token_variable] = std::nullopt;
  variables["BRAID_TERMINAL"] =
      config.is_on_terminal ? std::optional(std::to_string(terminal_columns())) : std::nullopt;
  if (!config.is_local()) {
    variables["BRAID_NODE"] = config.node.name;
  }
  if (!config.devices.empty()) {
    variables["CUDA_VISIBLE_DEVICES"] = visible_devices(config.devices);
  }
  return spec;
}

}  // namespace

Agent::Agent(EventLoop& loop, AgentOutput& output, AgentConfig config,
             std::function<void(const AgentEvent&)> emit)
    : loop_(loop),
      config_(std::move(config)),
      emit_(std::move(emit)),
      interface_(find_interface(config_)),
      context_{.loop = loop,
               .output = output,
               .node = config_.node.name,
               .on_change = [this] { update_soon(); },
               .on_signal = [this](int signal) { on_signal(signal); }},
      rendezvous_(loop, setup_for(config_, interface_),
                  [this](const CoordinatorOrder& order) { on_order(order); }),
      report_{rendezvous_.node(), config_.history},
      ticks_(loop.every(0.1, [this] { update(); })) {
  update();
}

void Agent::on_signal(int signal) {
  if (signal == SIGCHLD) {
    return update_soon();
  }
  if (signal == SIGTERM) {
    leave();
  } else {
    stop_job(signal);
  }
}

void Agent::leave() {
  if (!std::exchange(report_.is_leaving, true)) {
    emit_(Leave());
  }
  update_soon();
}

void Agent::stop_job(int signal) {
  if (report_.stop_signal == 0) {
    report_.stop_signal = signal;
  }
  update_soon();
}

void Agent::on_order(const CoordinatorOrder& order) {
  std::visit(MessageVisitor{[&](const CoordinatorView& view) { apply_view(view); },
                            [&](const StartOrder& orders) { start(orders); },
                            [&](const Notice& notice) { emit_(notice); },
                            [&](const Shutdown& shutdown) { shutdown_ = shutdown; }},
             order);
  update();
}

// A new coordinator may know less than this node until it has received this node's report.
void Agent::apply_view(const CoordinatorView& view) {
  const Generation known = report_.history.last;
  if (view.history.last.number >= known.number || !view.running.empty()) {
    report_.history = view.history;
  }
  if (report_.history.last.lineage == known.lineage) {
    report_.history.last.merge_progress(known.job_has_begun, known.saved_step, known.run);
  }
  if (working_ && view.running != report_.generation) {
    kill_group(working_);
  }
  if (working_) {
    working_->halt(view.halt_signal);
  }
  if (!working_ || view.halt_signal != 0) {
    standby_due_ = std::min(standby_due_, loop_.now() + standby_failures_);
  }
}

void Agent::start(const StartOrder& order) {
  report_.generation = order.generation.id;
  report_.has_begun = report_.is_stalled = false;
  report_.outcomes.clear();
  report_.stall_locations.clear();
  kill_group(working_);
  if (!standby_ || standby_->id() != order.standby) {
    const std::string node = display_name(report_.node.name);
    report_.outcomes = {
        {.kind = WorkerOutcome::Kind::failure,
         .status = 1,
         .message = fmt::format("a new worker on {} died just before it was to start", node)}};
    return;
  }
  working_ = std::move(standby_);
  working_->start(order);
  standby_failures_ = 0;
  standby_due_ = INFINITY;
}

void Agent::update_soon() {
  if (!pending_update_) {
    pending_update_ = loop_.every(0, [this] { update(); });
  }
}

void Agent::update() {
  pending_update_.reset();
  if (!ticks_) {
    return;
  }
  if (working_) {
    update_working_group(*working_);
  }
  if (shutdown_) {
    kill_group(working_);
    kill_group(standby_);
  } else {
    update_standby();
  }
  dying_.remove_if([](const auto& worker_group) { return !worker_group->is_alive(); });
  report_.is_working = working_ || !dying_.empty();
  rendezvous_.report(report_);
  if (announced_history_ != history()) {
    announced_history_ = history();
    emit_(history());
  }
  if (shutdown_ && rendezvous_.may_close()) {
    ticks_.reset();
    emit_(*shutdown_);
  }
}

void Agent::update_working_group(WorkerGroup& worker_group) {
  worker_group.check(history().policy);
  const Heartbeat heartbeat = worker_group.heartbeat();
  report_.outcomes = worker_group.outcomes();
  report_.stall_locations = worker_group.stall_locations();
  report_.has_begun = heartbeat.has_begun;
  report_.is_stalled = worker_group.is_stalled(history().policy, loop_.now());
  report_.history.last.merge_progress(heartbeat.has_begun, heartbeat.saved_step, heartbeat.run);
  if (heartbeat.has_begun) {
    standby_due_ = std::min(standby_due_, loop_.now() + standby_delay_seconds);
  }
}

void Agent::update_standby() {
  if (report_.standby && report_.standby->is_outdated(history().traits)) {
    kill_group(standby_);
  }
  if (!standby_ && wants_standby()) {
    standby_ = std::make_unique<WorkerGroup>(context_, worker_spec_for(config_, interface_),
                                             WorkerConfig{.interface = interface_,
                                                          .rank_counts = config_.rank_counts,
                                                          .job_texts = job_texts_,
                                                          .data_files = history().traits.data_files},
                                             config_.slots);
  }
  if (standby_) {
    standby_->check(history().policy);
  }
  if (const auto end = standby_ ? standby_->early_end() : std::nullopt) {
    kill_group(standby_);
    standby_due_ = loop_.now() + standby_failures_++;
    const bool may_pass = end->kind == WorkerOutcome::Kind::failure && history().policy.max_restarts > 0;
    if (!may_pass || standby_failures_ == max_standby_failures) {
      report_.startup_failure = {
          .kind = Shutdown::Kind::refused, .status = end->status, .message = end->message};
    }
  }
  report_.standby = standby_ ? standby_->standby() : std::nullopt;
  if (standby_ && job_texts_.empty()) {
    job_texts_ = standby_->job_texts();
  }
}

bool Agent::wants_standby() const {
  const bool may_start_again =
      history().traits.can_resume && (!config_.is_local() || history().policy.max_restarts > 0);
  return !report_.startup_failure && loop_.now() >= standby_due_ && (may_start_again || !has_started_work());
}

void Agent::kill_group(std::unique_ptr<WorkerGroup>& worker_group) {
  if (!worker_group) {
    return;
  }
  worker_group->kill();
  dying_.push_back(std::move(worker_group));
}

}  // namespace braid::launch
