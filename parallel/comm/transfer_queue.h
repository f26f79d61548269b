// Runs a rank's CPU transfers in order, also while it computes.
#pragma once

#include <deque>
#include <exception>
#include <mutex>
#include <thread>

#include "parallel/comm/wire.h"
#include "support/descriptor.h"

namespace braid::parallel {

/// Messages that travel together. Peers are numbered as on the wire.
struct TransferRound {
  std::vector<Message> sends;
  std::vector<Message> receives;
  std::function<void()> then;  ///< Runs once they have ended, before the next round starts.
};

/// One rank's transfers on one channel, which it runs a round at a time.
///
/// A wire moves only while something calls it. A waiting thread does so, and while the rank computes, a
/// background thread polls it a few thousand times a second. That thread sleeps on a timer, which a wait
/// stops, so a transfer that is awaited at once never wakes it.
class TransferQueue {
 public:
  TransferQueue(std::shared_ptr<Wire> wire, Channel channel);
  TransferQueue(const TransferQueue&) = delete;
  TransferQueue& operator=(const TransferQueue&) = delete;
  ~TransferQueue();

  /// Appends `rounds`, and returns a ticket to wait for them with.
  int64_t push(std::vector<TransferRound> rounds);
  void wait(int64_t ticket);

 private:
  void advance();
  bool has_ended(const TransferRound& round);
  void post(const TransferRound& round);
  void set_timer(bool is_running);
  void run_in_background();

  std::mutex mutex_;
  OwnedDescriptor timer_;
  std::deque<TransferRound> rounds_;
  std::shared_ptr<Wire> wire_;
  Channel channel_;
  bool front_is_posted_ = false;
  bool stopping_ = false;
  int64_t rounds_ended_ = 0;
  std::exception_ptr error_;
  std::thread background_;
};

}  // namespace braid::parallel
