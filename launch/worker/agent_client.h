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
  WorkerConfig await_briefing() { return worker_config_.get_future().get(); }
  RankAssignment await_seat(const Readiness& readiness);

  /// Returns once it has been sent, with the last vitals.
  void say_last_words(const Outcome& outcome);

 private:
  void send(const FromWorker& message);
  void hear(const std::string& bytes);
  void forward_signals();

  Loop loop_;
  std::unique_ptr<Connection> link_;
  int signals_;
  std::promise<WorkerConfig> worker_config_;
  std::promise<RankAssignment> rank_assignment_;
  Subscription pulses_;
  Subscription signal_watch_;
  std::optional<LoopThread> thread_;
};

}  // namespace braid
