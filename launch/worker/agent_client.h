#pragma once

#include <future>

#include "launch/agent/worker_protocol.h"
#include "launch/net/connection.h"

namespace braid {

/// A worker's line to its agent. A thread of its own sends the vitals and passes signals on, whatever the
/// worker does.
class Liaison {
 public:
  explicit Liaison(int descriptor);
  ~Liaison();

  /// Each waits for the agent, and may be called once.
  Briefing await_briefing() { return briefing_.get_future().get(); }
  Seating await_seat(const Readiness& readiness);

  /// Returns once it has been sent, with the last vitals.
  void say_last_words(const Outcome& outcome);

 private:
  void send(const FromWorker& message);
  void hear(const std::string& bytes);
  void forward_signals();

  Loop loop_;
  std::unique_ptr<Link> link_;
  int signals_;
  std::promise<Briefing> briefing_;
  std::promise<Seating> seating_;
  Subscription pulses_;
  Subscription signal_watch_;
  std::optional<LoopThread> thread_;
};

}  // namespace braid
