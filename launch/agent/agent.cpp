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
#include "support/text.h"

namespace braid {
namespace {

constexpr int most_standby_failures = 5;
// The first steps should not have to share the processors with the next crew's start.
constexpr double head_start_seconds = 0.5;

Interface find_interface(const Assignment& assignment) {
  if (assignment.is_local()) {
    return {};
  }
  const std::string& own = assignment.node.endpoint.host;
  for (const Node& host : assignment.hosts) {
    if (host.endpoint.host != own) {
      return interface_of(own, host.endpoint.host);
    }
  }
  return interface_of(own);
}

Rendezvous::Setup setup_for(const Assignment& assignment, const Interface& interface) {
  Node node = assignment.node;
  node.id = random_id();
  return {node,
          interface.address,
          assignment.token,
          assignment.rendezvous,
          assignment.hosts,
          assignment.seeds,
          assignment.history,
          assignment.may_found,
          assignment.may_change_port};
}

// A filter's slots count among the GPUs that the node may use.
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

Process::Recipe recipe_for(const Assignment& assignment, const Interface& interface) {
  Process::Recipe recipe{{own_program()}, {assignment.variables.begin(), assignment.variables.end()}};
  recipe.command.insert(recipe.command.end(), assignment.command.begin(), assignment.command.end());
  Variables& variables = recipe.variables;
  const auto is_set = [&](const char* name) {
    return variables.contains(name) || environment_variable(name);
  };
  const auto suggest = [&](const char* name, const std::string& value) {
    if (!is_set(name)) {
      variables[name] = value;
    }
  };
  // Left to itself, NCCL chooses an interface. With the sign, it does not take the name for a prefix.
  const auto conf_file = variables.contains("NCCL_CONF_FILE") ? variables["NCCL_CONF_FILE"]
                                                              : environment_variable("NCCL_CONF_FILE");
  if (!nccl_file_setting("NCCL_SOCKET_IFNAME", conf_file)) {
    suggest("NCCL_SOCKET_IFNAME", assignment.is_local() ? "lo" : "=" + interface.name);
  }
  suggest("UCX_LOG_FILE", "stderr");
  suggest("UCX_DEBUG_SIGNO", "0");  // Or a closed terminal's SIGHUP turns on its debugging output.
  if (!is_set("UCX_TLS")) {
    suggest(memory_hooks_variable, "no");
  }
  variables[token_variable] = std::nullopt;
  variables["BRAID_TERMINAL"] = assignment.is_on_terminal ? std::optional("1") : std::nullopt;
  if (!assignment.is_local()) {
    variables["BRAID_NODE"] = assignment.node.name;
  }
  if (!assignment.devices.empty()) {
    variables["CUDA_VISIBLE_DEVICES"] = visible_devices(assignment.devices);
  }
  return recipe;
}

}  // namespace

Agent::Agent(Loop& loop, Output& output, Assignment assignment, std::function<void(const Bulletin&)> announce)
    : loop_(loop),
      assignment_(std::move(assignment)),
      announce_(std::move(announce)),
      interface_(find_interface(assignment_)),
      surroundings_{loop, output, assignment_.node.name, [this] { update_soon(); },
                    [this](int signal) { take_signal(signal); }},
      rendezvous_(loop, setup_for(assignment_, interface_), [this](const Order& order) { obey(order); }),
      report_{rendezvous_.node(), assignment_.history},
      ticks_(loop.every(0.1, [this] { update(); })) {
  update();
}

void Agent::take_signal(int signal) {
  if (signal == SIGCHLD) {
    return update_soon();
  }
  signal == SIGTERM ? leave() : stop_job(signal);
}

void Agent::leave() {
  if (!std::exchange(report_.is_leaving, true)) {
    announce_(Leave());
  }
  update_soon();
}

void Agent::stop_job(int signal) {
  if (report_.stop_signal == 0) {
    report_.stop_signal = signal;
  }
  update_soon();
}

void Agent::obey(const Order& order) {
  std::visit(
      MessageVisitor{[&](const View& view) { adopt(view); }, [&](const Start& orders) { start(orders); },
                     [&](const Notice& notice) { announce_(notice); },
                     [&](const Ending& ending) { ending_ = ending; }},
      order);
  update();
}

// A new coordinator may know less than this node, until it has heard from it.
void Agent::adopt(const View& view) {
  const Generation known = report_.history.last;
  if (view.history.last.number >= known.number || !view.running.empty()) {
    report_.history = view.history;
  }
  if (report_.history.last.family == known.family) {
    report_.history.last.learn(known.job_has_begun, known.saved_step, known.run);
  }
  if (working_ && view.running != report_.generation) {
    retire(working_);
  }
  if (working_) {
    working_->halt(view.halt);
  }
  if (!working_ || view.halt != 0) {
    standby_due_ = std::min(standby_due_, loop_.now() + standby_failures_);
  }
}

void Agent::start(const Start& order) {
  report_.generation = order.generation.id;
  report_.has_begun = report_.is_still = false;
  report_.outcomes.clear();
  report_.held_up.clear();
  retire(working_);
  if (!standby_ || standby_->id() != order.standby) {
    const std::string node = display_name(report_.node.name);
    report_.outcomes = {
        {Outcome::Kind::failure, 1, fmt::format("a new worker on {} died as it was needed", node)}};
    return;
  }
  working_ = std::move(standby_);
  working_->start(order);
  standby_failures_ = 0;
  standby_due_ = INFINITY;
}

void Agent::update_soon() {
  if (!prompt_update_) {
    prompt_update_ = loop_.every(0, [this] { update(); });
  }
}

void Agent::update() {
  prompt_update_.reset();
  if (!ticks_) {
    return;
  }
  if (working_) {
    tend_working_crew(*working_);
  }
  if (ending_) {
    retire(working_);
    retire(standby_);
  } else {
    tend_standby();
  }
  dying_.remove_if([](const auto& worker_group) { return !worker_group->is_alive(); });
  report_.is_working = working_ || !dying_.empty();
  rendezvous_.report(report_);
  if (announced_history_ != history()) {
    announced_history_ = history();
    announce_(history());
  }
  if (ending_ && rendezvous_.may_close()) {
    ticks_.reset();
    announce_(*ending_);
  }
}

void Agent::tend_working_crew(WorkerGroup& worker_group) {
  worker_group.check(history().rules);
  const Heartbeat vitals = worker_group.vitals();
  report_.outcomes = worker_group.outcomes();
  report_.held_up = worker_group.held_up();
  report_.has_begun = vitals.has_begun;
  report_.is_still = worker_group.is_still(history().rules, loop_.now());
  report_.history.last.learn(vitals.has_begun, vitals.saved_step, vitals.run);
  if (vitals.has_begun) {
    standby_due_ = std::min(standby_due_, loop_.now() + head_start_seconds);
  }
}

void Agent::tend_standby() {
  if (report_.standby && report_.standby->is_outdated(history().traits)) {
    retire(standby_);
  }
  if (!standby_ && wants_standby()) {
    standby_ = std::make_unique<WorkerGroup>(
        surroundings_, recipe_for(assignment_, interface_),
        WorkerConfig{interface_, false, assignment_.rank_counts, job_texts_, history().traits.data_files},
        assignment_.slots);
  }
  if (standby_) {
    standby_->check(history().rules);
  }
  if (const auto end = standby_ ? standby_->early_end() : std::nullopt) {
    retire(standby_);
    standby_due_ = loop_.now() + standby_failures_++;
    const bool may_pass = end->kind == Outcome::Kind::failure && history().rules.max_restarts > 0;
    if (!may_pass || standby_failures_ == most_standby_failures) {
      report_.unfitness = {Ending::Kind::refused, end->status, end->message};
    }
  }
  report_.standby = standby_ ? standby_->standby() : std::nullopt;
  if (standby_ && job_texts_.empty()) {
    job_texts_ = standby_->job_texts();
  }
}

bool Agent::wants_standby() const {
  const bool may_start_again =
      history().traits.can_resume && (!assignment_.is_local() || history().rules.max_restarts > 0);
  return !report_.unfitness && loop_.now() >= standby_due_ && (may_start_again || !has_started_work());
}

void Agent::retire(std::unique_ptr<WorkerGroup>& worker_group) {
  if (!worker_group) {
    return;
  }
  worker_group->kill();
  dying_.push_back(std::move(worker_group));
}

}  // namespace braid
