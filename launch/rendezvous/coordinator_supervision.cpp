// The coordinator's work while a generation runs: when to halt it, and whether to restart after it ends.
#include <algorithm>
#include <cmath>
#include <csignal>

#include "launch/rendezvous/coordinator.h"
#include "support/signals.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::launch {
namespace {

using Kind = WorkerOutcome::Kind;

constexpr int failures_to_exclude = 3;
constexpr double max_backoff_seconds = 60;
// A generation that lasts this long resets the failure counts, or rare failures would end a job of months.
constexpr double failure_reset_seconds = 600;
// Nodes often join together, and one pause can then admit them all.
constexpr double join_batch_seconds = 1;

std::string as_subject(const Members& members) {
  return list_names(names_of(members)) + (members.size() == 1 ? " is" : " are");
}

Shutdown shutdown_after(const WorkerOutcome& outcome, Shutdown::Kind kind) {
  return {.kind = kind, .status = outcome.status, .message = outcome.message};
}

}  // namespace

bool Coordinator::is_excluded(const Member& member) const {
  const auto failures = history_.failures.find(member.name());
  return failures != history_.failures.end() && failures->second >= failures_to_exclude;
}

Members Coordinator::last_started() {
  return filter_members(all(), [&](const Member& member) { return member.started == history_.last.id; });
}

void Coordinator::supervise(GenerationMonitor& monitor) {
  if (monitor.has_begun()) {
    history_.last.trained_nodes = history_.state_holders;
  }
  if (const auto cause = monitor.end_cause(history_.policy, now_)) {
    return handle_generation_end(*cause, monitor.has_begun());
  }
  if (monitor.has_begun() && history_.last.leaving_nodes.empty()) {
    waiting_since_.reset();
    last_wait_notice_.clear();
    has_collected_from_spares_ = false;
  }
  if (monitor.has_begun() && now_ > monitor.start_time() + failure_reset_seconds) {
    history_.restarts = 0;
    std::erase_if(history_.failures, [](const auto& entry) { return entry.second < failures_to_exclude; });
  }
  if (halt_signal_ != 0 || monitor.is_ending() || !history_.last.leaving_nodes.empty()) {
    return;
  }

  const Members leaving_nodes =
      filter_members(all(), [](const Member& member) { return member.report.is_leaving; });
  const Members needed = filter_members(leaving_nodes, [&](const Member& member) {
    return monitor.has(member) || member.report.node.id == own_id_;
  });
  if (!needed.empty() && history_.stop_signal == 0 && !history_.traits.can_resume) {
    history_.stop_signal = SIGTERM;
  }
  if (history_.stop_signal != 0) {
    return halt(history_.stop_signal, "");
  }
  if (std::ssize(leaving_nodes) == size()) {
    return halt(SIGTERM, "");
  }
  if (!needed.empty()) {
    return halt(regroup_signal, as_subject(needed) + " leaving");
  }
  for (const Member* spare : leaving_nodes) {
    notify(spare->name() + " left");
    dismiss(*spare, {.kind = Shutdown::Kind::left, .status = static_cast<int>(status_after(SIGTERM))});
  }
  if (!history_.traits.can_resume) {
    return;
  }
  if (is_stepping_down_) {
    return halt(regroup_signal, "other nodes of this job are in reach again");
  }

  const Members outside = filter_members(
      available(), [&](const Member& member) { return !monitor.has(member) && !is_excluded(member); });
  const Members joiners = filter_members(outside, &Member::is_ready);
  const bool is_full = monitor.size() >= history_.policy.max_nodes;
  const std::vector<std::string> known =
      std::exchange(history_.spares, names_of(is_full ? joiners : Members()));
  for (const std::string& spare : history_.spares) {
    if (std::ranges::count(known, spare) == 0) {
      notify(spare + " waits as a spare");
    }
  }
  if (joiners.empty() || is_full) {
    return newcomer_since_.reset();
  }
  const double since = newcomer_since_.value_or(now_);
  newcomer_since_ = since;
  // The pause is short only if the standby workers are ready.
  const bool are_all_prepared =
      std::ranges::all_of(all(), [](const Member* member) { return member->report.standby.has_value(); });
  if (monitor.has_begun() && (are_all_prepared || now_ > since + join_batch_seconds)) {
    halt(regroup_signal, as_subject(joiners) + " joining");
  }
}

void Coordinator::halt(int signal, const std::string& reason) {
  halt_signal_ = signal;
  reason_ = reason;
  if (!reason.empty()) {
    notify(reason + ", so the job saves and regroups");
  }
}

void Coordinator::handle_generation_end(const GenerationMonitor::EndCause& cause, bool had_begun) {
  WorkerOutcome outcome = cause.outcome;
  const int halt = std::exchange(halt_signal_, 0);
  if (!history_.last.leaving_nodes.empty()) {
    handle_handover_end(cause);
  }
  // The time that a generation spent starting does not count towards --wait-timeout.
  if (waiting_since_ && monitor_) {
    *waiting_since_ += now_ - monitor_->start_time();
  }
  monitor_.reset();
  idle_since_ = now_;
  if (!history_.last.leaving_nodes.empty()) {
    return;
  }

  // If the generation never loaded the state, the previous nodes still hold it.
  for (const std::string& name : had_begun ? std::vector<std::string>() : previous_state_holders_) {
    if (std::ranges::count(history_.state_holders, name) == 0) {
      history_.state_holders.push_back(name);
    }
  }
  const bool is_stop = halt != 0 && halt != regroup_signal;
  if (outcome.kind == Kind::stopped && !is_stop) {
    return;
  }
  if (outcome.kind == Kind::stopped && !history_.traits.can_resume && !history_.last.lineage.empty()) {
    outcome.message = fmt::format("stopped by {}, with nothing saved, as the job keeps no checkpoints",
                                  stop_signal_name(halt));
  }
  if (outcome.kind == Kind::stopped && history_.stop_signal == 0) {
    // Every node was leaving, but another may have joined since. Workers that stop without a message may
    // have been starting, and so have uploaded nothing.
    if (!available().empty() || (uploads_on_handover() && outcome.message.empty())) {
      return;
    }
    return end(shutdown_after(outcome, Shutdown::Kind::left));
  }
  if (outcome.kind == Kind::done || outcome.kind == Kind::stopped || history_.stop_signal != 0) {
    return end(shutdown_after(outcome, Shutdown::Kind::job_ended));
  }
  // Every node is leaving, and the last save has failed.
  if (is_stop && available().empty()) {
    return end(shutdown_after(outcome, Shutdown::Kind::left));
  }
  reason_ = outcome.message;
  if (!had_begun && blames_newcomers(cause)) {
    return;
  }
  if (outcome.kind == Kind::fatal || !history_.traits.can_resume) {
    return end(shutdown_after(outcome, Shutdown::Kind::job_ended));
  }
  if (outcome.kind == Kind::needs_more_nodes) {
    return handle_shortage(outcome);
  }
  if (!cause.is_loss) {
    restart_after(cause);
  }
}

// After a lost node, the handover is retried. After a failure, the leaving nodes go anyway, as they have
// little time.
void Coordinator::handle_handover_end(const GenerationMonitor::EndCause& cause) {
  if (cause.is_loss || !monitor_) {
    return;
  }
  const std::vector<std::string>& leaving_nodes = history_.last.leaving_nodes;
  history_.state_holders = names_of(filter_members(all(), [&](const Member& member) {
    return monitor_->has(member) && std::ranges::count(leaving_nodes, member.name()) == 0;
  }));
  if (cause.outcome.kind == Kind::done) {
    return;
  }
  const Members stranded = filter_members(all(), [&](const Member& member) {
    return member.report.is_leaving && std::ranges::count(leaving_nodes, member.name()) > 0;
  });
  if (stranded.empty()) {
    notify("could not move the checkpoints: " + cause.outcome.message);
  }
  dismiss_with_state(stranded, cause.outcome.message);
}

// If a job that has trained fails to start with new nodes, they are blamed, and the job survives.
bool Coordinator::blames_newcomers(const GenerationMonitor::EndCause& cause) {
  const WorkerOutcome& outcome = cause.outcome;
  const Generation& generation = history_.last;
  if (cause.is_loss || outcome.kind == Kind::needs_more_nodes || generation.has_trained(cause.node)) {
    return false;
  }
  const Members members = last_started();
  const Members suspects = filter_members(members, [&](const Member& member) {
    return !generation.has_trained(member.name()) && !is_excluded(member) &&
           (cause.node.empty() || cause.node == member.name());
  });
  const auto has_trained = [&](const Member* member) { return generation.has_trained(member->name()); };
  if (suspects.empty() || std::ranges::none_of(members, has_trained)) {
    return false;
  }
  if (outcome.kind == Kind::fatal) {
    for (const Member* member : suspects) {
      refuse(*member, {.status = outcome.status, .message = outcome.message});
    }
    return true;
  }
  notify(fmt::format("the job could not start with {}: {}", list_names(names_of(suspects)), outcome.message));
  for (const Member* member : suspects) {
    count_failure(member->name());
  }
  return true;
}

// Returns true if this failure has excluded the node.
bool Coordinator::count_failure(const std::string& node) {
  if (++history_.failures[node] != failures_to_exclude) {
    return false;
  }
  const std::vector<std::string> usable = names_of(available());
  if (std::ranges::count(usable, node) > 0) {
    return false;
  }
  notify(fmt::format("node {} has failed {} times, so it is set aside", node, failures_to_exclude));
  return true;
}

void Coordinator::restart_after(const GenerationMonitor::EndCause& cause) {
  const WorkerOutcome& outcome = cause.outcome;
  const int limit = history_.policy.max_restarts;
  if (history_.restarts >= limit) {
    return end({.kind = Shutdown::Kind::job_ended,
                .status = outcome.status,
                .message = outcome.message +
                           (limit == 0 ? ""
                                       : fmt::format("\n  The job has had the {} that --max-restarts allows.",
                                                     counted(limit, "restart")))});
  }
  const int before = history_.restarts++;
  const double backoff = before == 0 ? 0 : std::min(max_backoff_seconds, std::exp2(before - 1));
  backoff_until_ = now_ + backoff;
  notify(fmt::format("{}\n  Restart {} of {} follows{}.", outcome.message, history_.restarts, limit,
                     backoff > 0 ? " in " + format_clock(backoff) : ""));
  if (cause.node.empty() || !count_failure(cause.node)) {
    return;
  }
  // One node has caused these restarts, so they do not count against the others.
  history_.restarts = std::max(0, history_.restarts - failures_to_exclude);
  backoff_until_ = now_;
}

// It is worth waiting only if other nodes may come.
void Coordinator::handle_shortage(const WorkerOutcome& outcome) {
  Shortage shortage{outcome};
  const auto used = std::ssize(last_started());
  for (const Member* member : all()) {
    // A node that joined too late for this generation, or a spare with its own disk, may still help.
    const bool is_untried =
        member->started != history_.last.id &&
        (used < history_.policy.max_nodes || (history_.traits.is_node_local && !has_collected_from_spares_));
    if (!is_untried) {
      shortage.tried.insert(member->report.node.id);
    }
  }
  const bool has_spares = std::ssize(shortage.tried) < size();
  const bool lacks_state =
      history_.traits.is_node_local && outcome.status == static_cast<int>(ExitStatus::bad_input);
  const bool may_get_more_nodes =
      history_.last.job_has_begun ? lacks_state || size() < history_.policy.max_nodes : !awaited_.empty();
  if (!has_spares && !may_get_more_nodes) {
    return end(shutdown_after(outcome, Shutdown::Kind::job_ended));
  }
  shortage_ = shortage;
}

}  // namespace braid::launch
