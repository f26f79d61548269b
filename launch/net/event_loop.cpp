#include "launch/net/event_loop.h"

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <optional>

#include "support/stopwatch.h"

namespace braid::launch {
namespace {

constexpr double max_clock_step = 0.5;

// Calls back each time that `wait` completes, while the subscription is held. A callback may release it.
template <class Source>
void keep_calling(const std::shared_ptr<Source>& source) {
  source->wait([weak = std::weak_ptr(source)](const std::error_code& error) {
    const std::shared_ptr<Source> held = weak.lock();
    if (error || !held) {
      return;
    }
    held->callback();
    if (held.use_count() > 1) {
      keep_calling(held);
    }
  });
}

struct RepeatingTimer {
  asio::steady_timer timer;
  std::chrono::microseconds period;
  EventLoop::Callback callback;

  void wait(auto then) {
    timer.expires_after(period);
    timer.async_wait(std::move(then));
  }
};

// It watches a duplicate of the descriptor, so that it can close its own at any time.
struct Reader {
  asio::posix::stream_descriptor stream;
  EventLoop::Callback callback;

  void wait(auto then) { stream.async_wait(asio::posix::stream_descriptor::wait_read, std::move(then)); }
};

}  // namespace

struct EventLoop::State {
  asio::io_context context{1};
  Stopwatch since_reading;
  double now = 0;
  std::optional<double> last_stall;
  Subscription clock_timer;
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {
  state_->clock_timer = every(max_clock_step / 4, [this] { now(); });
}

EventLoop::~EventLoop() = default;

void EventLoop::run() {
  state_->context.run();
  state_->context.restart();
}

void EventLoop::stop() { state_->context.stop(); }

void EventLoop::post(Callback callback) { asio::post(state_->context, std::move(callback)); }

Subscription EventLoop::every(double seconds, Callback callback) {
  const auto ticker = std::make_shared<RepeatingTimer>(
      RepeatingTimer{asio::steady_timer(state_->context),
                     std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6)), std::move(callback)});
  keep_calling(ticker);
  return ticker;
}

Subscription EventLoop::when_readable(int descriptor, Callback callback) {
  const auto reader = std::make_shared<Reader>(
      Reader{asio::posix::stream_descriptor(state_->context, ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0)),
             std::move(callback)});
  keep_calling(reader);
  return reader;
}

double EventLoop::now() {
  const double elapsed = std::exchange(state_->since_reading, {}).seconds();
  state_->now += std::min(elapsed, max_clock_step);
  if (elapsed > 2 * max_clock_step) {
    state_->last_stall = state_->now;
  }
  return state_->now;
}

bool EventLoop::has_stalled_within(double seconds) {
  const double time = now();
  return time < state_->last_stall.value_or(-seconds) + seconds;
}

asio::io_context& EventLoop::context() { return state_->context; }

}  // namespace braid::launch
