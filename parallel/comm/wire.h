// The interface that a CPU transport implements.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>

#include "parallel/comm/communicator.h"

namespace braid::parallel {

/// One of something for each channel.
template <class T>
class ByChannel {
 public:
  T& operator[](Channel channel) { return items_[static_cast<size_t>(channel)]; }
  auto begin() { return items_.begin(); }
  auto end() { return items_.end(); }

 private:
  std::array<T, channel_count> items_{};
};

/// All that a CPU transport has to supply: unbuffered messages between ranks, in order within each channel.
/// Any thread may call it, holding `mutex`.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// These post a message of 1 byte to 1 GiB, to or from another rank, and return at once.
  virtual void send(Channel channel, int peer, std::span<const std::byte> bytes) = 0;
  virtual void receive(Channel channel, int peer, std::span<std::byte> bytes) = 0;

  /// Moves a channel's posted messages along, and says whether all have ended. Throws `PeerFailure` if a peer
  /// has gone, and `size_mismatch` if the two ends of a message differ.
  virtual bool progress(Channel channel) = 0;

  std::mutex mutex;

 protected:
  [[noreturn]] static void size_mismatch(int sender, int receiver, size_t expected_bytes);
};

/// The group of all the ranks on a wire, with collectives built from its messages.
std::unique_ptr<Communicator> communicator_over(std::shared_ptr<Wire> wire);

}  // namespace braid::parallel
