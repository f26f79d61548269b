#include "launch/net/event_loop.h"

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <optional>

#include "support/stopwatch.h"

namespace braid {
namespace {

constexpr double longest_stride = 0.5;

// Calls back whenever `wait` ends, for as long as someone holds it. A callback may drop the last hold.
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
  Loop::Callback callback;

  void wait(auto then) {
    timer.expires_after(period);
    timer.async_wait(std::move(then));
  }
};

// It watches a copy of the descriptor, which it may close whenever it is dropped.
struct Reader {
  asio::posix::stream_descriptor stream;
  Loop::Callback callback;

  void wait(auto then) { stream.async_wait(asio::posix::stream_descriptor::wait_read, std::move(then)); }
};

}  // namespace

struct Loop::State {
  asio::io_context context{1};
  Stopwatch since_reading;
  double now = 0;
  std::optional<double> last_stall;
  Subscription pulse;
};

Loop::Loop() : state_(std::make_unique<State>()) {
  state_->pulse = every(longest_stride / 4, [this] { now(); });
}

Loop::~Loop() = default;

void Loop::run() {
  state_->context.run();
  state_->context.restart();
}

void Loop::stop() { state_->context.stop(); }

void Loop::post(Callback callback) { asio::post(state_->context, std::move(callback)); }

Subscription Loop::every(double seconds, Callback callback) {
  const auto ticker = std::make_shared<RepeatingTimer>(
      RepeatingTimer{asio::steady_timer(state_->context),
                     std::chrono::microseconds(static_cast<int64_t>(seconds * 1e6)), std::move(callback)});
  keep_calling(ticker);
  return ticker;
}

Subscription Loop::when_readable(int descriptor, Callback callback) {
  const auto reader = std::make_shared<Reader>(
      Reader{asio::posix::stream_descriptor(state_->context, ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0)),
             std::move(callback)});
  keep_calling(reader);
  return reader;
}

double Loop::now() {
  const double stride = std::exchange(state_->since_reading, {}).seconds();
  state_->now += std::min(stride, longest_stride);
  if (stride > 2 * longest_stride) {
    state_->last_stall = state_->now;
  }
  return state_->now;
}

bool Loop::has_stalled_within(double seconds) {
  const double time = now();
  return time < state_->last_stall.value_or(-seconds) + seconds;
}

asio::io_context& Loop::context() { return state_->context; }

}  // namespace braid
