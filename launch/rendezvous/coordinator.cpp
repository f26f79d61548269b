// Who the members are, and how a generation comes to start. coordinator_supervision.cpp follows it from
// there.
#include "launch/rendezvous/coordinator.h"

#include <algorithm>
#include <csignal>

#include "support/machine.h"
#include "support/signals.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

constexpr size_t ancestors_kept = 32;
constexpr double quiet_wait_seconds = 1;

}  // namespace

Coordinator::Coordinator(Beginning beginning, Post post, double now)
    : own_id_(std::move(beginning.own_id)),
      post_(std::move(post)),
      history_(std::move(beginning.history)),
      awaited_(std::move(beginning.awaited)),
      host_count_(awaited_.size()),
      now_(now),
      await_until_(now + beginning.patience_seconds),
      idle_since_(now),
      reason_(std::move(beginning.reason)) {}

void Coordinator::hear(const Report& report, double now) {
  now_ = now;
  const Node& node = report.node;
  if (dismissed_.contains(node.id)) {
    return;
  }
  if (ending_) {
    return post_.to_one(node.id, *ending_);
  }
  if (!members_.contains(node.id)) {
    const Members namesakes = those_of(all(), [&](const Member& each) { return each.name() == node.name; });
    if (!namesakes.empty() && namesakes[0]->report.node.endpoint != node.endpoint) {
      return refuse({report},
                    {.status = 2, .message = "another node has that name; set BRAID_NODE to a new one"});
    }
    if (!namesakes.empty()) {
      lose(std::string(namesakes[0]->report.node.id), "its agent was started again");
    }
    post_.to_one(node.id, View{history_, round_ ? history_.last.id : "", halt_});
  }
  awaited_.erase(node.name);
  Report& known = members_[node.id].report = report;
  absorb(report.history);
  if (history_.last.number > 0 && known.standby && known.standby->is_outdated(history_.traits)) {
    known.standby.reset();
  }
  if (round_ && round_->has(members_[node.id]) && report.generation == history_.last.id) {
    round_->hear(report, now);
  }
}

// A job that is training keeps its own history.
void Coordinator::absorb(const History& theirs) {
  if (theirs.last.number > history_.last.number && !round_) {
    for (const std::string& name : theirs.holders) {
      awaited_.insert(name);
    }
    for (const Member* member : all()) {
      awaited_.erase(member->name());
    }
    await_until_ = now_ + theirs.rules.heartbeat_seconds;
    history_ = theirs;
  }
  if (theirs.last.family != history_.last.family) {
    return;
  }
  history_.last.learn(theirs.last.job_has_begun, theirs.last.saved_step, theirs.last.run);
}

void Coordinator::lose(const std::string& id, const std::string& how) {
  const auto member = members_.find(id);
  if (member == members_.end()) {
    return;
  }
  const std::string loss = fmt::format("lost node {}, as {}", member->second.name(), how);
  if (round_) {
    round_->lose(id, loss);
  }
  members_.erase(member);
  if (history_.traits.can_resume && !ending_ && !has_retired_) {
    tell(loss);
  }
}

void Coordinator::decide(double now) {
  now_ = now;
  if (!ending_ && !has_retired_) {
    vet();
  }
  if (!ending_ && !has_retired_ && round_) {
    supervise(*round_);
  }
  if (!ending_ && !has_retired_ && !round_) {
    prepare();
  }
  if (!ending_) {
    publish();
  }
}

Members Coordinator::all() {
  Members members;
  for (auto& [id, member] : members_) {
    members.push_back(&member);
  }
  std::ranges::sort(members, {},
                    [](const Member* member) { return std::tie(member->report.node.seat, member->name()); });
  return members;
}

// A node that keeps failing is used only if the job cannot do without it.
Members Coordinator::available() {
  Members staying = those_of(all(), [](const Member& member) { return !member.report.is_leaving; });
  Members sound = those_of(staying, [&](const Member& member) { return !is_set_aside(member); });
  return std::ssize(sound) >= history_.rules.min_nodes ? sound : staying;
}

// The coordinator's own node comes first, so that the loss of a spare never stops the job.
Members Coordinator::choose(Members candidates) const {
  std::ranges::stable_sort(candidates, {}, [&](const Member* member) {
    return member->report.node.id == own_id_ ? 0 : is_holder(*member) ? 1 : 2;
  });
  candidates.resize(std::min<size_t>(candidates.size(), history_.rules.max_nodes));
  return candidates;
}

bool Coordinator::is_holder(const Member& member) const {
  return std::ranges::count(history_.holders, member.name()) > 0;
}

// Whether some that matter are still getting ready. A newcomer can join later.
bool Coordinator::is_slow(const Members& members) const {
  return now_ < idle_since_ + history_.rules.stuck_seconds &&
         std::ranges::any_of(
             members,
             [&](const Member* member) {
               return !member->is_ready() && (history_.last.number == 0 || is_holder(*member));
             });
}

// A node at work is left alone, even if its next workers have found something wrong.
void Coordinator::vet() {
  // At the start, a mistake that all nodes have made is told once.
  const Members unfit =
      those_of(all(), [](const Member& member) { return member.report.unfitness.has_value(); });
  if (!round_ && !unfit.empty() && std::ssize(unfit) == size()) {
    return end(unfit.front()->report.unfitness.value_or(Ending()));
  }
  const bool is_too_early = history_.last.number == 0 && those_of(all(), &Member::is_ready).empty();
  for (Member* member : all()) {
    const Report& report = member->report;
    const bool is_comparable = history_.last.number > 0 && report.standby;
    const bool differs = is_comparable && report.standby && report.standby->traits != history_.traits;
    member->is_admitted |= is_comparable && !differs;
    if (history_.stop_signal == 0 && (member->is_admitted || history_.last.number == 0)) {
      history_.stop_signal = report.stop_signal;
    }
    if (ending_ || is_too_early || (round_ && (round_->has(*member) || report.node.id == own_id_))) {
      continue;
    }
    if (report.unfitness) {
      refuse(*member, *report.unfitness);
    } else if (differs && report.standby) {
      refuse(*member, difference(report.standby->traits, history_.traits));
    }
  }
}

void Coordinator::prepare() {
  const Rules& rules = history_.rules;
  if (const int signal = history_.stop_signal; signal != 0) {
    return end({.status = static_cast<int>(status_after(signal)),
                .message = fmt::format("stopped by {} while no step was running", stop_signal_name(signal))});
  }
  const bool is_spent = history_.last.number > 0 && !history_.traits.can_resume;
  if (is_spent && members_.contains(own_id_) && is_holder(members_.at(own_id_))) {
    return end({.status = 1, .message = reason_});
  }
  if (!see_leavers_off() || is_holding_back_ || is_standing_down_) {
    return;
  }
  if (is_spent) {
    return wait("the job has begun without these nodes, and keeps no checkpoints");
  }
  if (!obstacle_.empty()) {
    return wait(obstacle_);
  }
  const Members present = available();
  if (std::ssize(present) < rules.min_nodes) {
    const std::vector<std::string> absent(awaited_.begin(), awaited_.end());
    return wait(fmt::format("the job needs {}, but has {} ({}){}", counted(rules.min_nodes, "node"),
                            present.size(), list_names(names_of(present)),
                            absent.empty() ? "" : "; there is no word from " + list_names(absent)));
  }
  const Members ready = those_of(present, &Member::is_ready);
  if (impasse_ && std::ranges::all_of(ready, [&](const Member* each) {
        return impasse_->tried.contains(each->report.node.id);
      })) {
    return wait(impasse_->outcome.message, impasse_->outcome.status);
  }
  if (now_ < rest_until_) {
    return;
  }
  if (is_awaiting()) {
    return report_delay("a word from " + list_names({awaited_.begin(), awaited_.end()}));
  }
  if (is_slow(present)) {
    const Members slow = those_of(present, [](const Member& member) { return !member.is_ready(); });
    const std::string nodes = list_names(names_of(slow));  // A job on one machine names none.
    return report_delay(
        fmt::format("the workers{} to start and read the data", nodes.empty() ? "" : " on " + nodes));
  }
  if (std::ssize(ready) < rules.min_nodes) {
    return wait("some nodes' workers are not ready");
  }
  if (history_.last.number == 0) {
    history_.traits = commonest_traits(ready);
    for (const Member* member : ready) {
      const Traits traits = member->report.standby.value_or(Standby()).traits;
      if (traits == history_.traits) {
        continue;
      }
      return refuse(*member, difference(traits, history_.traits));
    }
    if (!awaited_.empty()) {
      tell("starting without " + list_names({awaited_.begin(), awaited_.end()}) + ", which may join later");
    }
  }
  // Spares may have the state that the others lack.
  const Members chosen = choose(ready);
  if (impasse_ && history_.traits.is_node_local && chosen.size() < ready.size()) {
    has_pooled_ = true;
    return start(ready, names_of(those_of(ready, [&](const Member& each) {
                   return std::ranges::count(chosen, &each) == 0;
                 })));
  }
  start(chosen, {});
}

// True once there are none, and this coordinator is still in office.
bool Coordinator::see_leavers_off() {
  const Members leavers = those_of(all(), [](const Member& member) { return member.report.is_leaving; });
  if (leavers.empty()) {
    return true;
  }
  const bool has_state = history_.traits.is_node_local && history_.last.number > 0;
  const Members givers =
      those_of(leavers, [&](const Member& member) { return has_state && is_holder(member); });
  const Members stayers = available();
  if (!givers.empty()) {
    if (is_awaiting() || is_slow(givers) || is_slow(stayers)) {
      return false;
    }
    Members parties = choose(those_of(stayers, &Member::is_ready));
    const Members ready_givers = those_of(givers, &Member::is_ready);
    if (!parties.empty() && !ready_givers.empty()) {
      parties.insert(parties.end(), ready_givers.begin(), ready_givers.end());
      start(parties, names_of(ready_givers));
      return false;
    }
    if (parties.empty() && !stayers.empty() && now_ < idle_since_ + history_.rules.stuck_seconds) {
      return false;
    }
  }
  const auto status = static_cast<int>(status_after(SIGTERM));
  if (stayers.empty()) {
    end({Ending::Kind::left, status, "stopped by SIGTERM; run the same command to go on"});
    return false;
  }
  tell(list_names(names_of(leavers)) + " left");
  const Members others =
      those_of(leavers, [&](const Member& each) { return std::ranges::count(givers, &each) == 0; });
  for (const Member* leaver : others) {
    dismiss(*leaver, {Ending::Kind::left, status, ""});
  }
  dismiss_with_state(givers, "no workers were ready to move them");
  return !has_retired_;
}

// Scripts release a machine on the status of a clean handover, so these get another.
void Coordinator::dismiss_with_state(const Members& leavers, const std::string& cause) {
  for (const Member* leaver : leavers) {
    const std::string message = fmt::format(
        "node {} has left without handing over its checkpoints, so its disk is still needed: {}\n  Keep that "
        "disk, and start the node again to let the job read it.",
        leaver->name(), cause);
    tell_others(*leaver, message);
    dismiss(*leaver, {Ending::Kind::left, static_cast<int>(ExitStatus::failed), message});
  }
}

void Coordinator::tell_others(const Member& member, const std::string& text) const {
  for (const auto& [id, other] : members_) {
    if (id != member.report.node.id) {
      post_.to_one(id, Notice{text});
    }
  }
}

// Most waits are over too soon to be worth a word.
void Coordinator::wait(const std::string& why, int status) {
  const double limit = history_.rules.wait_seconds;
  const double since = waiting_since_.value_or(now_);
  waiting_since_ = since;
  if (now_ >= since + limit) {
    return end({Ending::Kind::timeout, status,
                fmt::format("gave up after waiting for {} (--wait-timeout): {}", format_clock(limit), why)});
  }
  if (now_ >= since + quiet_wait_seconds && std::exchange(told_wait_, why) != why) {
    tell(fmt::format("waiting for up to {}: {}", format_clock(since + limit - now_), why));
  }
}

void Coordinator::report_delay(const std::string& subject) {
  if (now_ < idle_since_ + WaitNotice::quiet_seconds || std::exchange(told_wait_, subject) == subject) {
    return;
  }
  tell("waiting for " + subject);
}

void Coordinator::start(Members members, const std::vector<std::string>& leavers) {
  members = those_of(all(), [&](const Member& member) { return std::ranges::count(members, &member) > 0; });
  Generation& generation = history_.last;
  if (generation.number == 0 && members.front()->report.node.endpoint.port != 0) {
    generation.family = random_id();
  }
  if (generation.number > 0) {
    generation.ancestors.push_back(generation.id);
  }
  if (generation.ancestors.size() > ancestors_kept) {
    generation.ancestors.erase(generation.ancestors.begin());
  }
  generation.id = random_id();
  generation.reason = generation.number++ == 0 ? "the job started" : reason_;
  generation.leavers = leavers;

  const std::vector<std::string> names = names_of(members);
  old_holders_ = history_.holders;
  if (leavers.empty()) {
    history_.holders = names;
  }
  const GenerationMonitor& round = round_.emplace(members, now_);
  history_.spares = names_of(
      those_of(all(), [&](const Member& member) { return member.is_ready() && !round.has(member); }));
  impasse_.reset();
  newcomer_since_.reset();
  halt_ = 0;

  Start order{generation};
  std::vector<Standby> crews;
  for (const Member* member : members) {
    const Standby& worker_group = crews.emplace_back(member->report.standby.value_or(Standby()));
    order.addresses.insert(order.addresses.end(), worker_group.addresses.begin(),
                           worker_group.addresses.end());
  }
  if (!generation.job_has_begun) {
    order.generation.first_ranks = generation.first_ranks = static_cast<int>(order.addresses.size());
  }
  if (!leavers.empty()) {
    tell("moving the checkpoints off " + list_names(leavers));
  } else if (!generation.family.empty()) {
    tell(fmt::format("generation {}: {} on {}{}", generation.number,
                     counted(std::ssize(order.addresses), "rank"), list_names(names),
                     history_.spares.empty() ? "" : "; spare: " + list_names(history_.spares)));
  }
  publish();
  for (size_t index = 0; index < members.size(); ++index) {
    members[index]->started = generation.id;
    members[index]->is_admitted = true;
    order.standby = crews[index].id;
    post_.to_one(members[index]->report.node.id, order);
    order.first_rank += static_cast<int>(crews[index].addresses.size());
  }
}

void Coordinator::dismiss(const Member& member, const Ending& ending) {
  const std::string id = member.report.node.id;
  if (members_.contains(id)) {
    std::erase(history_.holders, member.name());
  }
  has_retired_ |= id == own_id_;
  dismissed_.insert(id);
  members_.erase(id);
  publish();
  post_.to_one(id, ending);
}

// Bad input is not waited out, so a job that cannot start without the node ends with it.
void Coordinator::refuse(const Member& member, Ending ending) {
  ending.kind = Ending::Kind::refused;
  if (size() == 1 && member.report.node.id == own_id_ && !member.report.standby) {
    return end(ending);
  }
  ending.message = fmt::format("node {} cannot take part: {}", member.name(), ending.message);
  if (size() == 1 && member.report.node.id == own_id_) {
    return end(ending);
  }
  const size_t others = members_.size() - members_.count(member.report.node.id) + awaited_.size();
  if (history_.last.number == 0 && host_count_ > 0 && std::cmp_less(others, history_.rules.min_nodes)) {
    return end({Ending::Kind::job, ending.status, ending.message});
  }
  tell_others(member, ending.message);
  dismiss(member, ending);
}

void Coordinator::end(const Ending& ending) {
  ending_ = ending;
  post_.to_all(ending);
}

void Coordinator::publish() {
  const View view{history_, round_ ? history_.last.id : "", halt_};
  if (published_ != view) {
    published_ = view;
    post_.to_all(view);
  }
}

}  // namespace braid
