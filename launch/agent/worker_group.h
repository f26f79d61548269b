#pragma once

#include <deque>

#include "launch/agent/worker.h"

namespace braid {

/// A node's workers for one generation. They are started before it, and stand by with the job read and the
/// libraries loaded, so that a recovery need not wait for that.
class WorkerGroup {
 public:
  WorkerGroup(const Worker::Surroundings& surroundings, Process::CorpusRequirements recipe,
              WorkerConfig worker_config, int slots);

  const std::string& id() const { return id_; }
  /// Once all are ready.
  std::optional<Standby> standby() const;
  /// As its first worker has read them. Empty until then.
  std::vector<std::string> job_texts() const {
    return workers_.front().readiness().value_or(Readiness()).findings.job_texts;
  }
  /// What has ended it before it was started, if anything has.
  std::optional<Outcome> early_end() const;

  void start(const Start& order);
  void halt(int signal);
  void kill();
  void check(const Rules& rules);

  bool is_alive();
  /// In the order of their coming. Those of killed workers are left out.
  const std::vector<Outcome>& outcomes() const { return outcomes_; }
  /// Whether any worker has begun, and what it has saved.
  Heartbeat vitals() const;
  std::vector<StallLocation> held_up() const;
  bool is_still(const Rules& rules, double now) const;

 private:
  std::string id_;
  bool was_given_files_;
  std::deque<Worker> workers_;
  std::vector<Outcome> outcomes_;
  int halt_ = 0;
  bool is_killed_ = false;
};

}  // namespace braid
