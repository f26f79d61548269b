// The coordinator's part while a generation runs: when to halt it, and what follows from its end.
#include <algorithm>
#include <cmath>
#include <csignal>

#include "launch/rendezvous/coordinator.h"
#include "support/signals.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

using Kind = Outcome::Kind;

constexpr int failures_to_set_aside = 3;
constexpr double longest_rest_seconds = 60;
// So long a run forgives the failures before it, or a job of months would die of rare ones.
constexpr double forgiveness_seconds = 600;
// Nodes often come together, and one pause can then serve them all.
constexpr double company_seconds = 1;

std::string as_subject(const Members& members) {
  return list_names(names_of(members)) + (members.size() == 1 ? " is" : " are");
}

}  // namespace

bool Coordinator::is_set_aside(const Member& member) const {
  const auto failures = history_.failures.find(member.name());
  return failures != history_.failures.end() && failures->second >= failures_to_set_aside;
}

Members Coordinator::last_started() {
  return those_of(all(), [&](const Member& member) { return member.started == history_.last.id; });
}

void Coordinator::supervise(GenerationMonitor& round) {
  if (round.has_begun()) {
    history_.last.veterans = history_.holders;
  }
  if (const auto verdict = round.judge(history_.rules, now_)) {
    return conclude(*verdict, round.has_begun());
  }
  if (round.has_begun() && history_.last.leavers.empty()) {
    waiting_since_.reset();
    told_wait_.clear();
    has_pooled_ = false;
  }
  if (round.has_begun() && now_ > round.start_time() + forgiveness_seconds) {
    history_.restarts = 0;
    std::erase_if(history_.failures, [](const auto& entry) { return entry.second < failures_to_set_aside; });
  }
  if (halt_ != 0 || round.is_ending() || !history_.last.leavers.empty()) {
    return;
  }

  const Members leavers = those_of(all(), [](const Member& member) { return member.report.is_leaving; });
  const Members missed = those_of(
      leavers, [&](const Member& member) { return round.has(member) || member.report.node.id == own_id_; });
  if (!missed.empty() && history_.stop_signal == 0 && !history_.traits.can_resume) {
    history_.stop_signal = SIGTERM;
  }
  if (history_.stop_signal != 0) {
    return halt(history_.stop_signal, "");
  }
  if (std::ssize(leavers) == size()) {
    return halt(SIGTERM, "");
  }
  if (!missed.empty()) {
    return halt(regroup_signal, as_subject(missed) + " leaving");
  }
  for (const Member* spare : leavers) {
    tell(spare->name() + " left");
    dismiss(*spare, {Ending::Kind::left, static_cast<int>(status_after(SIGTERM)), ""});
  }
  if (!history_.traits.can_resume) {
    return;
  }
  if (is_standing_down_) {
    return halt(regroup_signal, "other nodes of this job are in reach again");
  }

  const Members outside = those_of(
      available(), [&](const Member& member) { return !round.has(member) && !is_set_aside(member); });
  const Members joiners = those_of(outside, &Member::is_ready);
  const bool is_full = round.size() >= history_.rules.max_nodes;
  const std::vector<std::string> known =
      std::exchange(history_.spares, names_of(is_full ? joiners : Members()));
  for (const std::string& spare : history_.spares) {
    if (std::ranges::count(known, spare) == 0) {
      tell(spare + " waits as a spare");
    }
  }
  if (joiners.empty() || is_full) {
    return newcomer_since_.reset();
  }
  const double since = newcomer_since_.value_or(now_);
  newcomer_since_ = since;
  // The pause is short only if the next workers are waiting already.
  const bool are_all_prepared =
      std::ranges::all_of(all(), [](const Member* member) { return member->report.standby.has_value(); });
  if (round.has_begun() && (are_all_prepared || now_ > since + company_seconds)) {
    halt(regroup_signal, as_subject(joiners) + " joining");
  }
}

void Coordinator::halt(int signal, const std::string& reason) {
  halt_ = signal;
  reason_ = reason;
  if (!reason.empty()) {
    tell(reason + ", so the job saves and regroups");
  }
}

void Coordinator::conclude(const GenerationMonitor::Verdict& verdict, bool had_begun) {
  Outcome outcome = verdict.outcome;
  const int halt = std::exchange(halt_, 0);
  if (!history_.last.leavers.empty()) {
    conclude_handover(verdict);
  }
  // The time that a generation took to start was no wait.
  if (waiting_since_ && round_) {
    *waiting_since_ += now_ - round_->start_time();
  }
  round_.reset();
  idle_since_ = now_;
  if (!history_.last.leavers.empty()) {
    return;
  }

  // The state is still where it was, if it was never loaded.
  for (const std::string& name : had_begun ? std::vector<std::string>() : old_holders_) {
    if (std::ranges::count(history_.holders, name) == 0) {
      history_.holders.push_back(name);
    }
  }
  const bool is_stop = halt != 0 && halt != regroup_signal;
  if (outcome.kind == Kind::stopped && !is_stop) {
    return;
  }
  if (outcome.kind == Kind::stopped && !history_.traits.can_resume && !history_.last.family.empty()) {
    outcome.message = fmt::format("stopped by {}, with nothing saved, as the job keeps no checkpoints",
                                  stop_signal_name(halt));
  }
  if (outcome.kind == Kind::stopped && history_.stop_signal == 0) {
    // Every node was leaving, though one may have come since.
    if (!available().empty()) {
      return;
    }
    return end({Ending::Kind::left, outcome.status, outcome.message});
  }
  if (outcome.kind == Kind::done || outcome.kind == Kind::stopped || history_.stop_signal != 0) {
    return end({Ending::Kind::job, outcome.status, outcome.message});
  }
  // Every node is leaving, and the last save has failed.
  if (is_stop && available().empty()) {
    return end({Ending::Kind::left, outcome.status, outcome.message});
  }
  reason_ = outcome.message;
  if (!had_begun && blames_newcomers(verdict)) {
    return;
  }
  if (outcome.kind == Kind::hopeless || !history_.traits.can_resume) {
    return end({Ending::Kind::job, outcome.status, outcome.message});
  }
  if (outcome.kind == Kind::wanting) {
    return meet_impasse(outcome);
  }
  if (!verdict.is_loss) {
    restart_after(verdict);
  }
}

// After a loss it is tried again. After a failure the leavers go all the same, as they have little time.
void Coordinator::conclude_handover(const GenerationMonitor::Verdict& verdict) {
  if (verdict.is_loss || !round_) {
    return;
  }
  const std::vector<std::string>& leavers = history_.last.leavers;
  history_.holders = names_of(those_of(all(), [&](const Member& member) {
    return round_->has(member) && std::ranges::count(leavers, member.name()) == 0;
  }));
  if (verdict.outcome.kind == Kind::done) {
    return;
  }
  const Members stranded = those_of(all(), [&](const Member& member) {
    return member.report.is_leaving && std::ranges::count(leavers, member.name()) > 0;
  });
  if (stranded.empty()) {
    tell("could not move the checkpoints: " + verdict.outcome.message);
  }
  dismiss_with_state(stranded, verdict.outcome.message);
}

// A job that has trained, and cannot start again with new nodes, is not to die of them.
bool Coordinator::blames_newcomers(const GenerationMonitor::Verdict& verdict) {
  const Outcome& outcome = verdict.outcome;
  const Generation& generation = history_.last;
  if (verdict.is_loss || outcome.kind == Kind::wanting || generation.is_veteran(verdict.node)) {
    return false;
  }
  const Members members = last_started();
  const Members suspects = those_of(members, [&](const Member& member) {
    return !generation.is_veteran(member.name()) && !is_set_aside(member) &&
           (verdict.node.empty() || verdict.node == member.name());
  });
  const auto is_veteran = [&](const Member* member) { return generation.is_veteran(member->name()); };
  if (suspects.empty() || std::ranges::none_of(members, is_veteran)) {
    return false;
  }
  if (outcome.kind == Kind::hopeless) {
    for (const Member* member : suspects) {
      refuse(*member, {.status = outcome.status, .message = outcome.message});
    }
    return true;
  }
  tell(fmt::format("the job could not start with {}: {}", list_names(names_of(suspects)), outcome.message));
  for (const Member* member : suspects) {
    count_failure(member->name());
  }
  return true;
}

// True if that has set the node aside.
bool Coordinator::count_failure(const std::string& node) {
  if (++history_.failures[node] != failures_to_set_aside) {
    return false;
  }
  const std::vector<std::string> usable = names_of(available());
  if (std::ranges::count(usable, node) > 0) {
    return false;
  }
  tell(fmt::format("node {} has failed {} times, so it is set aside", node, failures_to_set_aside));
  return true;
}

void Coordinator::restart_after(const GenerationMonitor::Verdict& verdict) {
  const Outcome& outcome = verdict.outcome;
  const int limit = history_.rules.max_restarts;
  if (history_.restarts >= limit) {
    return end(
        {Ending::Kind::job, outcome.status,
         outcome.message + (limit == 0 ? ""
                                       : fmt::format("\n  The job has had the {} that --max-restarts allows.",
                                                     counted(limit, "restart")))});
  }
  const int before = history_.restarts++;
  const double rest = before == 0 ? 0 : std::min(longest_rest_seconds, std::exp2(before - 1));
  rest_until_ = now_ + rest;
  tell(fmt::format("{}\n  Restart {} of {} follows{}.", outcome.message, history_.restarts, limit,
                   rest > 0 ? " in " + format_clock(rest) : ""));
  if (verdict.node.empty() || !count_failure(verdict.node)) {
    return;
  }
  // The blame is found, and the other nodes have earned none.
  history_.restarts = std::max(0, history_.restarts - failures_to_set_aside);
  rest_until_ = now_;
}

// It is worth waiting only if other nodes may come.
void Coordinator::meet_impasse(const Outcome& outcome) {
  Impasse impasse{outcome};
  const auto used = std::ssize(last_started());
  for (const Member* member : all()) {
    // One that came too late for this generation, or a spare with a disk of its own, may yet help.
    const bool is_untried =
        member->started != history_.last.id &&
        (used < history_.rules.max_nodes || (history_.traits.is_node_local && !has_pooled_));
    if (!is_untried) {
      impasse.tried.insert(member->report.node.id);
    }
  }
  const bool has_spares = std::ssize(impasse.tried) < size();
  const bool lacks_state =
      history_.traits.is_node_local && outcome.status == static_cast<int>(ExitStatus::bad_input);
  const bool has_hope =
      history_.last.job_has_begun ? lacks_state || size() < history_.rules.max_nodes : !awaited_.empty();
  if (!has_spares && !has_hope) {
    return end({Ending::Kind::job, outcome.status, outcome.message});
  }
  impasse_ = impasse;
}

}  // namespace braid
