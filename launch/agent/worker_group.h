#pragma once

#include <deque>

#include "launch/agent/worker.h"

namespace braid {

/// A node's workers for one generation. They are started before it, and stand by with the job read and the
/// libraries loaded, so that a recovery need not wait for that.
class WorkerGroup {
 public:
  WorkerGroup(const Worker::SharedContext& context, Process::Spec spec, WorkerConfig worker_config,
              int slots);

  const std::string& id() const { return id_; }
  /// Once all are ready.
  std::optional<StandbyWorkers> standby() const;
  /// As its first worker has read them. Empty until then.
  std::vector<std::string> job_texts() const {
    return workers_.front().readiness().value_or(Readiness()).findings.job_texts;
  }
  /// What has ended it before it was started, if anything has.
  std::optional<WorkerOutcome> early_end() const;

  void start(const StartOrder& order);
  void halt(int signal);
  void kill();
  void check(const LaunchPolicy& policy);

  bool is_alive();
  /// In the order of their coming. Those of killed workers are left out.
  const std::vector<WorkerOutcome>& outcomes() const { return outcomes_; }
  /// Whether any worker has begun, and what it has saved.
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

}  // namespace braid
