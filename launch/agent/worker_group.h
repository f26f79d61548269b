// The workers of one node, handled as a unit.
#pragma once

#include <deque>

#include "launch/agent/worker.h"

namespace braid::launch {

/// A node's workers for one generation. They are started ahead of it, and stand by with the job read and the
/// libraries loaded, so that a recovery does not wait for that.
class WorkerGroup {
 public:
  WorkerGroup(const Worker::SharedContext& context, Process::Spec spec, WorkerConfig worker_config,
              int slots);

  const std::string& id() const { return id_; }
  /// Empty until all workers are ready.
  std::optional<StandbyWorkers> standby() const;
  /// The job files' contents, once the first worker has read them.
  std::vector<std::string> job_texts() const {
    return workers_.front().readiness().value_or(Readiness()).findings.job_texts;
  }
  /// The outcome, if the group has ended before it was given ranks.
  std::optional<WorkerOutcome> early_end() const;

  void start(const StartOrder& order);
  void halt(int signal);
  void kill();
  void check(const LaunchPolicy& policy);

  bool is_alive();
  /// In the order in which the workers ended. Killed workers are left out.
  const std::vector<WorkerOutcome>& outcomes() const { return outcomes_; }
  /// The workers' heartbeats combined: whether any has begun, its run, and the last saved step.
  Heartbeat heartbeat() const;
  std::vector<StallLocation> stall_locations() const;
  bool is_stalled(const LaunchPolicy& policy, double now) const;

 private:
  std::string id_;
  bool was_given_files_;
  std::deque<Worker> workers_;
  std::vector<WorkerOutcome> outcomes_;
  int halt_signal_ = 0;
  bool is_killed_ = false;
};

}  // namespace braid::launch
