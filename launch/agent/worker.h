// The agent's side of a worker process: its messages, output, log file and exit.
#pragma once

#include "launch/agent/output.h"
#include "launch/agent/process.h"
#include "launch/agent/watchdog.h"
#include "launch/agent/worker_protocol.h"
#include "launch/net/connection.h"

namespace braid::launch {

/// One rank's process, as its agent sees it.
class Worker {
 public:
  /// What all of an agent's workers share.
  struct SharedContext {
    EventLoop& loop;
    AgentOutput& output;
    std::string node;                 ///< The node's name, for messages. Empty in a local job.
    std::function<void()> on_change;  ///< It may be called at any time, so it must defer its work.
    std::function<void(int)> on_signal;
  };

  Worker(const SharedContext& context, Process::Spec spec, const WorkerConfig& worker_config, int slot);

  const std::optional<Readiness>& readiness() const { return readiness_; }
  const Watchdog& watchdog() const { return watchdog_; }
  /// A hung worker has an outcome while it is still being killed.
  const std::optional<WorkerOutcome>& outcome() const { return outcome_; }
  /// Set only while it makes no progress, so that a healthy node's report does not change.
  std::optional<StallLocation> stall_location() const;
  bool is_alive() { return !process_.poll(); }

  void assign_rank(const RankAssignment& rank_assignment);
  void signal(int number);
  void kill() { process_.kill(); }
  /// Checks whether it has exited or hung.
  void check(const LaunchPolicy& policy);

 private:
  struct Pipes;
  Worker(const SharedContext& context, Process::Spec spec, Pipes pipes, int slot);

  void on_message(const std::string& bytes);
  void take_output(std::string_view text, bool is_error);
  void open_log();
  void end(WorkerOutcome outcome);
  WorkerOutcome outcome_of(int status) const;
  std::string title() const;

  const SharedContext& context_;
  int slot_;
  Process process_;
  Watchdog watchdog_;
  std::unique_ptr<Connection> connection_;
  PipeReader standard_output_;
  PipeReader standard_error_;
  std::optional<Readiness> readiness_;
  std::optional<int> rank_;
  std::optional<WorkerOutcome> reported_outcome_;
  std::optional<WorkerOutcome> outcome_;
  std::filesystem::path log_path_;
  BackgroundWriter::Sink log_;
  std::string unlogged_;  // Buffered until the log opens, which is late so that bad input leaves no folder.
  std::string unseen_errors_;  // The end of its standard error, if the user has not seen it.
};

}  // namespace braid::launch
