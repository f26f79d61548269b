#include "launch/agent/worker_group.h"

#include <algorithm>

#include "support/machine.h"

namespace braid::launch {

WorkerGroup::WorkerGroup(const Worker::SharedContext& context, Process::Spec spec, WorkerConfig worker_config,
                         int slots)
    : id_(random_id()), was_given_files_(!worker_config.data_files.empty()) {
  const bool is_local = worker_config.interface.address.empty();
  for (int slot = 0; slot < slots; ++slot) {
    // Only in a local job is a rank known before its process starts.
    spec.variables["BRAID_RANK"] = is_local ? std::optional(std::to_string(slot)) : std::nullopt;
    spec.variables["BRAID_WORLD"] = is_local ? std::optional(std::to_string(slots)) : std::nullopt;
    worker_config.is_node_leader = !is_local && slot == 0;
    workers_.emplace_back(context, spec, worker_config, slot);
  }
}

std::optional<StandbyWorkers> WorkerGroup::standby() const {
  StandbyWorkers standby{.id = id_, .was_given_files = was_given_files_};
  for (const Worker& worker : workers_) {
    const std::optional<Readiness>& readiness = worker.readiness();
    if (!readiness || worker.outcome()) {
      return std::nullopt;
    }
    if (standby.addresses.empty()) {
      standby.traits = readiness->findings.traits;
    }
    standby.addresses.push_back(readiness->address);
  }
  return standby;
}

std::optional<WorkerOutcome> WorkerGroup::early_end() const {
  const auto failure =
      std::ranges::find_if(outcomes_, [](const WorkerOutcome& outcome) { return outcome.status != 0; });
  return failure != outcomes_.end() ? *failure : workers_.front().outcome();
}

void WorkerGroup::start(const StartOrder& order) {
  RankAssignment rank_assignment{
      .generation = order.generation, .rank = order.first_rank, .addresses = order.addresses};
  for (Worker& worker : workers_) {
    worker.assign_rank(rank_assignment);
    ++rank_assignment.rank;
  }
}

void WorkerGroup::halt(int signal) {
  if (signal == 0 || std::exchange(halt_signal_, signal) == signal) {
    return;
  }
  for (Worker& worker : workers_) {
    worker.signal(signal);
  }
}

void WorkerGroup::kill() {
  is_killed_ = true;
  for (Worker& worker : workers_) {
    worker.kill();
  }
}

void WorkerGroup::check(const LaunchPolicy& policy) {
  for (Worker& worker : workers_) {
    if (is_killed_ || worker.outcome()) {
      continue;
    }
    worker.check(policy);
    if (const auto& outcome = worker.outcome()) {
      outcomes_.push_back(*outcome);
    }
  }
}

bool WorkerGroup::is_alive() { return std::ranges::any_of(workers_, &Worker::is_alive); }

Heartbeat WorkerGroup::heartbeat() const {
  Heartbeat all;
  for (const Worker& worker : workers_) {
    all.has_begun |= worker.watchdog().heartbeat().has_begun;
    if (all.run.empty()) {
      all.run = worker.watchdog().heartbeat().run;
    }
    all.saved_step = std::max(all.saved_step, worker.watchdog().heartbeat().saved_step);
  }
  return all;
}

std::vector<StallLocation> WorkerGroup::stall_locations() const {
  std::vector<StallLocation> all;
  for (const Worker& worker : workers_) {
    if (const auto location = worker.stall_location()) {
      all.push_back(*location);
    }
  }
  return all;
}

// Only training reports progress continuously, so other commands never count as stalled.
bool WorkerGroup::is_stalled(const LaunchPolicy& policy, double now) const {
  return std::ranges::all_of(workers_, [&](const Worker& worker) {
    const std::optional<Readiness>& readiness = worker.readiness();
    return readiness && !readiness->findings.log_folder.empty() &&
           worker.watchdog().seconds_without_progress(now) > stall_timeout_factor * policy.stuck_seconds;
  });
}

}  // namespace braid::launch
