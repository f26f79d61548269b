#include "parallel/comm/transfer_queue.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <set>

#include "support/error.h"
#include "support/heartbeat.h"
#include "support/stopwatch.h"
#include "support/units.h"

namespace braid::parallel {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::nanoseconds background_period = 400us;

// Calls `post` with each run of a tensor's bytes that is short enough for a wire.
template <class Post>
void for_each_run(const at::Tensor& data, const Post& post) {
  for (std::span bytes(static_cast<std::byte*>(data.data_ptr()), data.nbytes()); !bytes.empty();) {
    const auto run = bytes.first(std::min<size_t>(bytes.size(), gibibyte));
    post(run);
    bytes = bytes.subspan(run.size());
  }
}

std::vector<int> peers_of(const TransferRound& round) {
  std::set<int> peers;
  for (const Message& message : round.sends) {
    peers.insert(message.peer);
  }
  for (const Message& message : round.receives) {
    peers.insert(message.peer);
  }
  return {peers.begin(), peers.end()};
}

bool has_only_small_messages(const TransferRound& round) {
  const auto is_small = [](const Message& message) { return message.data.nbytes() <= 64 * kibibyte; };
  return std::ranges::all_of(round.sends, is_small) && std::ranges::all_of(round.receives, is_small);
}

// How long a wait polls without sleeping: several times what the round takes if its peers are ready.
double polling_seconds(const TransferRound& round) { return has_only_small_messages(round) ? 1e-4 : 2e-3; }

// A long wait means that a peer is computing, perhaps on this very core, or is waiting for its disk. A large
// message still needs frequent polling to keep moving. A small one needs one, so its pauses grow with the
// wait.
std::chrono::duration<double> pause_for(const TransferRound& round, Channel channel, double waited_seconds) {
  if (has_only_small_messages(round)) {
    return std::clamp<std::chrono::duration<double>>(waited_seconds / 16 * 1s, 50us, 2ms);
  }
  return channel != Channel::training && waited_seconds > 0.05 ? 1000us : 50us;
}

}  // namespace

void Wire::size_mismatch(int sender, int receiver, size_t expected_bytes) {
  throw failure(
      "rank {} expected {} bytes from rank {}, but was sent another size: the ranks are out of step",
      receiver, expected_bytes, sender);
}

TransferQueue::TransferQueue(std::shared_ptr<Wire> wire, Channel channel)
    : timer_(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)), wire_(std::move(wire)), channel_(channel) {
  if (timer_.number() < 0) {
    throw failure("cannot create a timer for transfers: {}", std::strerror(errno));
  }
  background_ = std::thread([this] { run_in_background(); });
}

TransferQueue::~TransferQueue() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    set_timer(true);
  }
  background_.join();
}

int64_t TransferQueue::push(std::vector<TransferRound> rounds) {
  const std::scoped_lock lock(mutex_);
  const bool was_idle = rounds_.empty();
  std::ranges::move(rounds, std::back_inserter(rounds_));
  advance();
  if (was_idle && !rounds_.empty()) {
    set_timer(true);
  }
  return rounds_ended_ + std::ssize(rounds_);
}

void TransferQueue::wait(int64_t ticket) {
  const std::scoped_lock lock(mutex_);
  if (rounds_ended_ >= ticket) {
    return;
  }
  set_timer(false);
  // Notices are exchanged even if the job is stuck, so they do not count as a heartbeat.
  std::optional<WaitingForPeers> waiting;
  if (channel_ != Channel::signals) {
    waiting.emplace();
  }
  Stopwatch stalled;
  while (rounds_ended_ < ticket) {
    if (error_) {
      std::rethrow_exception(error_);
    }
    const int64_t before = rounds_ended_;
    advance();
    if (rounds_ended_ > before) {
      stalled = {};
    } else if (stalled.seconds() < polling_seconds(rounds_.front())) {
      std::this_thread::yield();
    } else {
      if (waiting && stalled.seconds() > 0.1) {
        WaitingForPeers::name(peers_of(rounds_.front()));
      }
      std::this_thread::sleep_for(pause_for(rounds_.front(), channel_, stalled.seconds()));
    }
  }
  if (!rounds_.empty()) {
    set_timer(true);
  }
}

void TransferQueue::advance() {
  if (error_) {
    return;
  }
  try {
    while (!rounds_.empty()) {
      if (!has_ended(rounds_.front())) {
        return;
      }
      if (rounds_.front().then) {
        rounds_.front().then();
      }
      rounds_.pop_front();
      front_is_posted_ = false;
      ++rounds_ended_;
      if (channel_ != Channel::signals) {
        mark_progress();
      }
    }
  } catch (...) {
    error_ = std::current_exception();
  }
}

bool TransferQueue::has_ended(const TransferRound& round) {
  const std::scoped_lock lock(wire_->mutex);
  if (!std::exchange(front_is_posted_, true)) {
    post(round);
  }
  return wire_->progress(channel_);
}

// A large message starts with a request, which the receiver answers. Sends go first so that this rank's
// request precedes its answer. Otherwise the peer's answer would queue behind its data, and the two
// directions take turns.
void TransferQueue::post(const TransferRound& round) {
  for (const Message& message : round.sends) {
    for_each_run(message.data, [&](std::span<std::byte> run) { wire_->send(channel_, message.peer, run); });
  }
  for (const Message& message : round.receives) {
    for_each_run(message.data,
                 [&](std::span<std::byte> run) { wire_->receive(channel_, message.peer, run); });
  }
}

// The timer expires once.
void TransferQueue::set_timer(bool is_running) {
  const itimerspec setting{.it_value = {.tv_nsec = is_running ? background_period.count() : 0}};
  ::timerfd_settime(timer_.number(), 0, &setting, nullptr);
}

void TransferQueue::run_in_background() {
  while (true) {
    uint64_t expirations = 0;
    if (::read(timer_.number(), &expirations, sizeof expirations) < 0) {
      continue;  // A signal has interrupted it.
    }
    const std::scoped_lock lock(mutex_);
    if (stopping_) {
      return;
    }
    advance();
    if (!rounds_.empty() && !error_) {
      set_timer(true);
    }
  }
}

}  // namespace braid::parallel
