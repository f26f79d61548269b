// A single-threaded event loop with timers, which keeps Asio out of other headers.
#pragma once

#include <functional>
#include <memory>
#include <thread>

namespace asio {
class io_context;  // NOLINT(*-naming)
}

namespace braid::launch {

/// Callbacks continue for as long as it is held.
using Subscription = std::shared_ptr<void>;

/// Runs callbacks, one at a time. Only `post` and `stop` may be called from another thread.
class EventLoop {
 public:
  using Callback = std::function<void()>;

  EventLoop();
  ~EventLoop();

  /// Runs until `stop` is called.
  void run();
  void stop();
  void post(Callback callback);

  Subscription every(double seconds, Callback callback);
  /// Calls back for as long as there is something to read. The descriptor stays the caller's.
  Subscription when_readable(int descriptor, Callback callback);

  /// Seconds for which this loop has been running. The clock pauses while the process is stopped or starved,
  /// so that its own stall never looks like a peer's timeout.
  double now();
  /// Whether the process has been stopped or starved within the last `seconds`.
  bool has_stalled_within(double seconds);

  asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Runs a loop on its own thread. Declare it after everything that the callbacks use.
class EventLoopThread {
 public:
  explicit EventLoopThread(EventLoop& loop) : loop_(loop), thread_([&loop] { loop.run(); }) {}
  ~EventLoopThread() { loop_.stop(); }

 private:
  EventLoop& loop_;
  std::jthread thread_;
};

}  // namespace braid::launch
