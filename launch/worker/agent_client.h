#pragma once

#include <future>

#include "launch/agent/worker_protocol.h"
#include "launch/net/connection.h"

namespace braid {

/// A worker's line to its agent. A thread of its own sends the vitals and passes signals on, whatever the
/// worker does.
class AgentClient {
 public:
  explicit AgentClient(int descriptor);
  ~AgentClient();

  /// Each waits for the agent, and may be called once.
  WorkerConfig await_config() { return worker_config_.get_future().get(); }
  RankAssignment await_rank(const Readiness& readiness);

  /// Returns once it has been sent, with the last vitals.
  void report_outcome(const WorkerOutcome& outcome);

 private:
  void send(const FromWorker& message);
  void on_message(const std::string& bytes);
  void forward_signals();

  EventLoop loop_;
  std::unique_ptr<Connection> connection_;
  int signals_;
  std::promise<WorkerConfig> worker_config_;
  std::promise<RankAssignment> rank_assignment_;
  Subscription heartbeats_;
  Subscription signal_watch_;
  std::optional<EventLoopThread> thread_;
};

}  // namespace braid
