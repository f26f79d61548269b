#pragma once

#include <functional>
#include <memory>
#include <thread>

namespace asio {
class io_context;  // NOLINT(*-naming)
}

namespace braid {

/// Calls go on for as long as it is kept.
using Subscription = std::shared_ptr<void>;

/// Runs callbacks, one at a time. Only `post` and `stop` may be called from another thread.
class EventLoop {
 public:
  using Callback = std::function<void()>;

  EventLoop();
  ~EventLoop();

  /// Until `stop`.
  void run();
  void stop();
  void post(Callback callback);

  Subscription every(double seconds, Callback callback);
  /// Calls back for as long as there is something to read. The descriptor stays the caller's.
  Subscription when_readable(int descriptor, Callback callback);

  /// Seconds for which this loop has been running. The clock stands while the process is stopped or starved,
  /// so that it never blames a peer for its own absence.
  double now();
  /// Whether that has happened in the last so many seconds.
  bool has_stalled_within(double seconds);

  asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Runs a loop on a thread of its own. Declare it after all that the callbacks use.
class EventLoopThread {
 public:
  explicit EventLoopThread(EventLoop& loop) : loop_(loop), thread_([&loop] { loop.run(); }) {}
  ~EventLoopThread() { loop_.stop(); }

 private:
  EventLoop& loop_;
  std::jthread thread_;
};

}  // namespace braid
