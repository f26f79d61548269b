// The worker's side of the connection to its agent.
#pragma once

#include <future>

#include "launch/agent/worker_protocol.h"
#include "launch/net/connection.h"

namespace braid::launch {

/// Its own thread sends heartbeats and forwards signals, whatever the worker is doing.
class AgentClient {
 public:
  explicit AgentClient(int descriptor);
  ~AgentClient();

  /// Each waits for the agent, and may be called once.
  WorkerConfig await_config() { return worker_config_.get_future().get(); }
  RankAssignment await_rank(const Readiness& readiness);

  /// Sends a final heartbeat and the outcome, before it returns.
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

}  // namespace braid::launch
