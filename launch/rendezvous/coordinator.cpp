// Membership, and the start of a generation. coordinator_supervision.cpp handles a generation that is
// running.
#include "launch/rendezvous/coordinator.h"

#include <algorithm>
#include <csignal>

#include "support/machine.h"
#include "support/signals.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::launch {
namespace {

constexpr size_t ancestors_kept = 32;
constexpr double quiet_wait_seconds = 1;

}  // namespace

Coordinator::Coordinator(InitialState initial, Outbox outbox, double now)
    : own_id_(std::move(initial.own_id)),
      outbox_(std::move(outbox)),
      history_(std::move(initial.history)),
      awaited_(std::move(initial.awaited)),
      host_count_(awaited_.size()),
      now_(now),
      await_until_(now + initial.wait_seconds),
      idle_since_(now),
      reason_(std::move(initial.reason)) {}

void Coordinator::on_report(const AgentReport& report, double now) {
  now_ = now;
  const Node& node = report.node;
  if (dismissed_.contains(node.id)) {
    return;
  }
  if (shutdown_) {
    return outbox_.to_one(node.id, *shutdown_);
  }
  if (!members_.contains(node.id)) {
    const Members same_name =
        filter_members(all(), [&](const Member& each) { return each.name() == node.name; });
    if (!same_name.empty() && same_name[0]->report.node.endpoint != node.endpoint) {
      return refuse({report},
                    {.status = 2, .message = "another node has that name; set BRAID_NODE to a new one"});
    }
    if (!same_name.empty()) {
      on_node_lost(std::string(same_name[0]->report.node.id), "its agent was started again");
    }
    outbox_.to_one(node.id, CoordinatorView{.history = history_,
                                            .running = monitor_ ? history_.last.id : "",
                                            .halt_signal = halt_signal_});
  }
  awaited_.erase(node.name);
  AgentReport& known = members_[node.id].report = report;
  merge_history(report.history);
  if (history_.last.number > 0 && known.standby && known.standby->is_outdated(history_.traits)) {
    known.standby.reset();
  }
  if (monitor_ && monitor_->has(members_[node.id]) && report.generation == history_.last.id) {
    monitor_->on_report(report, now);
  }
}

// A job that is training keeps its own history.
void Coordinator::merge_history(const JobHistory& theirs) {
  if (theirs.last.number > history_.last.number && !monitor_) {
    for (const std::string& name : theirs.state_holders) {
      awaited_.insert(name);
    }
    for (const Member* member : all()) {
      awaited_.erase(member->name());
    }
    await_until_ = now_ + theirs.policy.heartbeat_seconds;
    history_ = theirs;
  }
  if (theirs.last.lineage != history_.last.lineage) {
    return;
  }
  history_.last.merge_progress(theirs.last.job_has_begun, theirs.last.saved_step, theirs.last.run);
}

void Coordinator::on_node_lost(const std::string& id, const std::string& how) {
  const auto member = members_.find(id);
  if (member == members_.end()) {
    return;
  }
  const std::string loss = fmt::format("lost node {}, as {}", member->second.name(), how);
  if (monitor_) {
    monitor_->on_node_lost(id, loss);
  }
  members_.erase(member);
  if (history_.traits.can_resume && !shutdown_ && !has_left_) {
    notify(loss);
  }
}

void Coordinator::decide(double now) {
  now_ = now;
  if (!shutdown_ && !has_left_) {
    check_members();
  }
  if (!shutdown_ && !has_left_ && monitor_) {
    supervise(*monitor_);
  }
  if (!shutdown_ && !has_left_ && !monitor_) {
    try_to_start();
  }
  if (!shutdown_) {
    publish();
  }
}

Members Coordinator::all() {
  Members members;
  for (auto& [id, member] : members_) {
    members.push_back(&member);
  }
  std::ranges::sort(members, {}, [](const Member* member) {
    return std::tie(member->report.node.node_rank, member->name());
  });
  return members;
}

// A node that keeps failing is used only if the job would otherwise have too few.
Members Coordinator::available() {
  Members staying = filter_members(all(), [](const Member& member) { return !member.report.is_leaving; });
  Members healthy = filter_members(staying, [&](const Member& member) { return !is_excluded(member); });
  return std::ssize(healthy) >= history_.policy.min_nodes ? healthy : staying;
}

// The coordinator's own node comes first, so that the loss of a spare never stops the job.
Members Coordinator::choose(Members candidates) const {
  std::ranges::stable_sort(candidates, {}, [&](const Member* member) {
    return member->report.node.id == own_id_ ? 0 : holds_state(*member) ? 1 : 2;
  });
  candidates.resize(std::min<size_t>(candidates.size(), history_.policy.max_nodes));
  return candidates;
}

bool Coordinator::holds_state(const Member& member) const {
  return std::ranges::count(history_.state_holders, member.name()) > 0;
}

// Whether nodes that are worth waiting for are still starting. A new node is not, as it can join later.
bool Coordinator::is_slow(const Members& members) const {
  return now_ < idle_since_ + history_.policy.stuck_seconds &&
         std::ranges::any_of(
             members,
             [&](const Member* member) {
               return !member->is_ready() && (history_.last.number == 0 || holds_state(*member));
             });
}

// Refuses the nodes that cannot start workers, or whose job differs. A node that is training stays, even if
// its standby workers have found a problem.
void Coordinator::check_members() {
  // An error that all nodes have at the start is reported once.
  const Members failed =
      filter_members(all(), [](const Member& member) { return member.report.startup_failure.has_value(); });
  if (!monitor_ && !failed.empty() && std::ssize(failed) == size()) {
    return end(failed.front()->report.startup_failure.value_or(Shutdown()));
  }
  const bool is_too_early = history_.last.number == 0 && filter_members(all(), &Member::is_ready).empty();
  for (Member* member : all()) {
    const AgentReport& report = member->report;
    const bool is_comparable = history_.last.number > 0 && report.standby;
    const bool differs = is_comparable && report.standby && report.standby->traits != history_.traits;
    member->is_admitted |= is_comparable && !differs;
    if (history_.stop_signal == 0 && (member->is_admitted || history_.last.number == 0)) {
      history_.stop_signal = report.stop_signal;
    }
    if (shutdown_ || is_too_early || (monitor_ && (monitor_->has(*member) || report.node.id == own_id_))) {
      continue;
    }
    if (report.startup_failure) {
      refuse(*member, *report.startup_failure);
    } else if (differs && report.standby) {
      refuse(*member, traits_mismatch(report.standby->traits, history_.traits));
    }
  }
}

void Coordinator::try_to_start() {
  const LaunchPolicy& policy = history_.policy;
  if (const int signal = history_.stop_signal; signal != 0) {
    return end({.status = static_cast<int>(status_after(signal)),
                .message = fmt::format("stopped by {} while no step was running", stop_signal_name(signal))});
  }
  const bool cannot_restart = history_.last.number > 0 && !history_.traits.can_resume;
  if (cannot_restart && members_.contains(own_id_) && holds_state(members_.at(own_id_))) {
    return end({.status = 1, .message = reason_});
  }
  if (!dismiss_leavers() || is_start_paused_ || is_stepping_down_) {
    return;
  }
  if (cannot_restart) {
    return wait("the job has begun without these nodes, and keeps no checkpoints");
  }
  if (!blocker_.empty()) {
    return wait(blocker_);
  }
  const Members present = available();
  if (std::ssize(present) < policy.min_nodes) {
    const std::vector<std::string> absent(awaited_.begin(), awaited_.end());
    return wait(fmt::format("the job needs {}, but has {} ({}){}", counted(policy.min_nodes, "node"),
                            present.size(), list_names(names_of(present)),
                            absent.empty() ? "" : "; it has not heard from " + list_names(absent)));
  }
  const Members ready = filter_members(present, &Member::is_ready);
  if (shortage_ && std::ranges::all_of(ready, [&](const Member* each) {
        return shortage_->tried.contains(each->report.node.id);
      })) {
    return wait(shortage_->outcome.message, shortage_->outcome.status);
  }
  if (now_ < backoff_until_) {
    return;
  }
  if (is_awaiting()) {
    return report_delay(list_names({awaited_.begin(), awaited_.end()}) + " to connect");
  }
  if (is_slow(present)) {
    const Members slow = filter_members(present, [](const Member& member) { return !member.is_ready(); });
    const std::string nodes = list_names(names_of(slow));  // A job on one machine has no node names.
    return report_delay(
        fmt::format("the workers{} to start and read the data", nodes.empty() ? "" : " on " + nodes));
  }
  if (std::ssize(ready) < policy.min_nodes) {
    return wait("some nodes' workers are not ready");
  }
  if (history_.last.number == 0) {
    history_.traits = majority_traits(ready);
    for (const Member* member : ready) {
      const JobTraits traits = member->report.standby.value_or(StandbyWorkers()).traits;
      if (traits == history_.traits) {
        continue;
      }
      return refuse(*member, traits_mismatch(traits, history_.traits));
    }
    if (!awaited_.empty()) {
      notify("starting without " + list_names({awaited_.begin(), awaited_.end()}) + ", which may join later");
    }
  }
  // Spares may have the state that the others lack.
  const Members chosen = choose(ready);
  if (shortage_ && history_.traits.is_node_local && chosen.size() < ready.size()) {
    has_collected_from_spares_ = true;
    return start(ready, names_of(filter_members(ready, [&](const Member& each) {
                   return std::ranges::count(chosen, &each) == 0;
                 })));
  }
  start(chosen, {});
}

// Hands over the checkpoints of leaving nodes, and dismisses those nodes. Returns true once none is left and
// this node still coordinates.
bool Coordinator::dismiss_leavers() {
  const Members leaving_nodes =
      filter_members(all(), [](const Member& member) { return member.report.is_leaving; });
  if (leaving_nodes.empty()) {
    return true;
  }
  const bool has_state = history_.traits.is_node_local && history_.last.number > 0;
  const Members leaving_holders =
      filter_members(leaving_nodes, [&](const Member& member) { return has_state && holds_state(member); });
  const Members staying = available();
  if (!leaving_holders.empty()) {
    if (is_awaiting() || is_slow(leaving_holders) || is_slow(staying)) {
      return false;
    }
    Members participants = choose(filter_members(staying, &Member::is_ready));
    const Members ready_holders = filter_members(leaving_holders, &Member::is_ready);
    const bool is_last_upload = staying.empty() && uploads_on_handover();
    if ((!participants.empty() || is_last_upload) && !ready_holders.empty()) {
      participants.insert(participants.end(), ready_holders.begin(), ready_holders.end());
      start(participants, names_of(ready_holders));
      return false;
    }
    if (is_last_upload) {
      dismiss_with_state(leaving_holders, "no workers were ready to upload them");
      return false;
    }
    if (participants.empty() && !staying.empty() && now_ < idle_since_ + history_.policy.stuck_seconds) {
      return false;
    }
  }
  const auto status = static_cast<int>(status_after(SIGTERM));
  if (staying.empty()) {
    end({.kind = Shutdown::Kind::left,
         .status = status,
         .message = "stopped by SIGTERM; run the same command to go on"});
    return false;
  }
  notify(list_names(names_of(leaving_nodes)) + " left");
  const Members others = filter_members(
      leaving_nodes, [&](const Member& each) { return std::ranges::count(leaving_holders, &each) == 0; });
  for (const Member* leaver : others) {
    dismiss(*leaver, {.kind = Shutdown::Kind::left, .status = status});
  }
  dismiss_with_state(leaving_holders, "no workers were ready to move them");
  return !has_left_;
}

// A job on one machine has no lineage, and never regroups.
bool Coordinator::uploads_on_handover() const {
  return history_.traits.has_bucket && history_.last.job_has_begun && !history_.last.lineage.empty();
}

// Scripts release a machine when it exits with the status of a clean handover, so these nodes get another.
void Coordinator::dismiss_with_state(const Members& leaving_nodes, const std::string& cause) {
  for (const Member* leaver : leaving_nodes) {
    const std::string message = fmt::format(
        "node {} has left without handing over its checkpoints, so its disk is still needed: {}\n  Keep that "
        "disk, and start the node again to let the job read it.",
        leaver->name(), cause);
    notify_others(*leaver, message);
    dismiss(
        *leaver,
        {.kind = Shutdown::Kind::left, .status = static_cast<int>(ExitStatus::failed), .message = message});
  }
}

void Coordinator::notify_others(const Member& member, const std::string& text) const {
  for (const auto& [id, other] : members_) {
    if (id != member.report.node.id) {
      outbox_.to_one(id, Notice{text});
    }
  }
}

// Enforces --wait-timeout, and reports the wait unless it is brief.
void Coordinator::wait(const std::string& why, int status) {
  const double limit = history_.policy.wait_seconds;
  const double since = waiting_since_.value_or(now_);
  waiting_since_ = since;
  if (now_ >= since + limit) {
    return end({.kind = Shutdown::Kind::timeout,
                .status = status,
                .message = fmt::format("gave up after waiting for {} (--wait-timeout): {}",
                                       format_clock(limit), why)});
  }
  if (now_ >= since + quiet_wait_seconds && std::exchange(last_wait_notice_, why) != why) {
    notify(fmt::format("waiting for up to {}: {}", format_clock(since + limit - now_), why));
  }
}

void Coordinator::report_delay(const std::string& subject) {
  if (now_ < idle_since_ + WaitNotice::quiet_seconds ||
      std::exchange(last_wait_notice_, subject) == subject) {
    return;
  }
  notify("waiting for " + subject);
}

void Coordinator::start(Members members, const std::vector<std::string>& leaving_nodes) {
  members =
      filter_members(all(), [&](const Member& member) { return std::ranges::count(members, &member) > 0; });
  Generation& generation = history_.last;
  if (generation.number == 0 && members.front()->report.node.endpoint.port != 0) {
    generation.lineage = random_id();
  }
  if (generation.number > 0) {
    generation.ancestors.push_back(generation.id);
  }
  if (generation.ancestors.size() > ancestors_kept) {
    generation.ancestors.erase(generation.ancestors.begin());
  }
  generation.id = random_id();
  generation.reason = generation.number++ == 0 ? "the job started" : reason_;
  generation.leaving_nodes = leaving_nodes;
  generation.uploads = uploads_on_handover() && std::ssize(available()) < history_.policy.min_nodes;

  const std::vector<std::string> names = names_of(members);
  previous_state_holders_ = history_.state_holders;
  if (leaving_nodes.empty()) {
    history_.state_holders = names;
  }
  const GenerationMonitor& monitor = monitor_.emplace(members, now_);
  history_.spares = names_of(
      filter_members(all(), [&](const Member& member) { return member.is_ready() && !monitor.has(member); }));
  shortage_.reset();
  newcomer_since_.reset();
  halt_signal_ = 0;

  StartOrder order{generation};
  std::vector<StandbyWorkers> groups;
  for (const Member* member : members) {
    const StandbyWorkers& worker_group =
        groups.emplace_back(member->report.standby.value_or(StandbyWorkers()));
    order.addresses.insert(order.addresses.end(), worker_group.addresses.begin(),
                           worker_group.addresses.end());
  }
  if (!generation.job_has_begun) {
    order.generation.first_ranks = generation.first_ranks = static_cast<int>(order.addresses.size());
  }
  if (!leaving_nodes.empty()) {
    notify("moving the checkpoints off " + list_names(leaving_nodes));
  } else if (!generation.lineage.empty()) {
    notify(fmt::format("generation {}: {} on {}{}", generation.number,
                       counted(std::ssize(order.addresses), "rank"), list_names(names),
                       history_.spares.empty() ? "" : "; spare: " + list_names(history_.spares)));
  }
  publish();
  for (size_t index = 0; index < members.size(); ++index) {
    members[index]->started = generation.id;
    members[index]->is_admitted = true;
    order.standby = groups[index].id;
    outbox_.to_one(members[index]->report.node.id, order);
    order.first_rank += static_cast<int>(groups[index].addresses.size());
  }
}

void Coordinator::dismiss(const Member& member, const Shutdown& shutdown) {
  const std::string id = member.report.node.id;
  if (members_.contains(id)) {
    std::erase(history_.state_holders, member.name());
  }
  has_left_ |= id == own_id_;
  dismissed_.insert(id);
  members_.erase(id);
  publish();
  outbox_.to_one(id, shutdown);
}

// Waiting does not fix bad input, so a job that cannot start without the node ends too.
void Coordinator::refuse(const Member& member, Shutdown shutdown) {
  shutdown.kind = Shutdown::Kind::refused;
  if (size() == 1 && member.report.node.id == own_id_ && !member.report.standby) {
    return end(shutdown);
  }
  shutdown.message = fmt::format("node {} cannot take part: {}", member.name(), shutdown.message);
  if (size() == 1 && member.report.node.id == own_id_) {
    return end(shutdown);
  }
  const size_t others = members_.size() - members_.count(member.report.node.id) + awaited_.size();
  if (history_.last.number == 0 && host_count_ > 0 && std::cmp_less(others, history_.policy.min_nodes)) {
    return end({.kind = Shutdown::Kind::job_ended, .status = shutdown.status, .message = shutdown.message});
  }
  notify_others(member, shutdown.message);
  dismiss(member, shutdown);
}

void Coordinator::end(const Shutdown& shutdown) {
  shutdown_ = shutdown;
  outbox_.to_all(shutdown);
}

void Coordinator::publish() {
  const CoordinatorView view{
      .history = history_, .running = monitor_ ? history_.last.id : "", .halt_signal = halt_signal_};
  if (published_ != view) {
    published_ = view;
    outbox_.to_all(view);
  }
}

}  // namespace braid::launch
