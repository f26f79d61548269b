#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "parallel/comm/communicator.h"

namespace braid {

/// All that a CPU transport has to supply: ordered, unbuffered messages between ranks. One thread at a
/// time calls it, though not always the same one.
class Wire {
 public:
  virtual ~Wire() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// These post a message of 1 byte to 1 GiB, to or from another rank, and return at once.
  virtual void send(int peer, std::span<const std::byte> bytes) = 0;
  virtual void receive(int peer, std::span<std::byte> bytes) = 0;

  /// Moves the posted messages along, and says whether all have ended. Throws `PeerFailure` if a peer has
  /// gone, and `size_mismatch` if the two ends of a message differ.
  virtual bool progress() = 0;

 protected:
  [[noreturn]] static void size_mismatch(int sender, int receiver, size_t expected_bytes);
};

/// The group of all the ranks on a wire, with collectives built from its messages.
std::unique_ptr<Communicator> communicator_over(std::shared_ptr<Wire> wire);

}  // namespace braid
