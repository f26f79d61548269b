// The interface of a process group: collectives and point-to-point transfers.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace braid::parallel {

/// A transfer that has been started. Its buffers must not be touched until `wait` has returned.
class [[nodiscard]] Work {
 public:
  Work() = default;
  explicit Work(std::function<void()> wait) : wait_(std::move(wait)) {}

  /// Returns when the transfer has ended, or throws if it never will. A second call does nothing.
  void wait() const {
    if (wait_) {
      std::exchange(wait_, nullptr)();
    }
  }

 private:
  mutable std::function<void()> wait_;
};

struct Message {
  int peer = 0;
  at::Tensor data;
};

/// A rank's transfers keep their order within a channel. Channels do not wait for each other, so each may
/// have a thread of its own.
enum class Channel { training, saving, signals, uploading };
inline constexpr int channel_count = 4;

/// A group of ranks. Every call is asynchronous, works in place on contiguous tensors, and keeps them
/// alive until the transfer ends.
///
/// All transports follow NCCL's rules. A channel's transfers run one after another in the order in which the
/// rank started them, whatever their groups. There are no tags, and a send ends only once it is received.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Sums `data` over the group. Every rank gets the same bits.
  virtual Work all_reduce(const at::Tensor& data) = 0;

  /// `data` is `size()` equal parts. Afterwards part `rank()` holds its sum, and the others are undefined.
  virtual Work reduce_scatter(const at::Tensor& data) = 0;

  /// `data` is `size()` equal parts. Fills each from the rank of that number.
  virtual Work all_gather(const at::Tensor& data) = 0;

  /// Sends and receives as one transfer, which involves only the peers named. Messages between two ranks
  /// match in order, and must be of the same size.
  virtual Work exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) = 0;

  /// The group of `ranks`, numbered in that order. Its members call this, and no others.
  virtual std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) = 0;

  /// These ranks on another channel, for tensors on the host. It involves no other rank.
  virtual std::unique_ptr<Communicator> on_channel(Channel channel) = 0;
};

}  // namespace braid::parallel
