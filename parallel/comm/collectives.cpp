// The collectives, written once as rings of messages. Every CPU transport therefore sums in the same
// order, and making a group costs nothing.
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "parallel/comm/argument_checks.h"
#include "parallel/comm/transfer_queue.h"
#include "support/error.h"
#include "support/range.h"
#include "support/units.h"

namespace braid::parallel {
namespace {

using at::Tensor;

// Sums arrive in pieces of this size, so that they need little memory and are added from the cache.
constexpr int64_t piece_bytes = 2 * mebibyte;

// A plain loop: LibTorch's would start a team of threads from the background thread.
template <class T>
void add_as(const Tensor& sums, const Tensor& terms) {
  auto* out = sums.data_ptr<T>();
  std::transform(out, out + sums.numel(), terms.const_data_ptr<T>(), out, std::plus<>());
}

auto adder_for(at::ScalarType type) {
  if (type == at::kDouble) {
    return &add_as<double>;
  }
  if (type == at::kFloat) {
    return &add_as<float>;
  }
  if (type == at::kBFloat16) {
    return &add_as<at::BFloat16>;
  }
  if (type == at::kHalf) {
    return &add_as<at::Half>;
  }
  throw failure("cannot sum tensors of type {} across ranks", c10::toString(type));
}

// What all the groups of a rank share. A channel is opened when its first group is made.
struct ChannelQueues {
  struct Open {
    std::shared_ptr<TransferQueue> queue;
    Tensor inbox;  // Where each piece that is to be added lands.
  };

  const Open& open(Channel channel) {
    const std::scoped_lock lock(wire->mutex);
    if (!opened[channel].queue) {
      opened[channel] = {std::make_shared<TransferQueue>(wire, channel),
                         at::empty({channel == Channel::training ? piece_bytes : 64 * kibibyte}, at::kByte)};
    }
    return opened[channel];
  }

  std::shared_ptr<Wire> wire;
  ByChannel<Open> opened;
};

class WireCommunicator final : public Communicator {
 public:
  WireCommunicator(std::shared_ptr<ChannelQueues> channels, Channel channel, std::vector<int> members,
                   int rank)
      : channels_(std::move(channels)),
        channel_(channel),
        open_(channels_->open(channel)),
        members_(std::move(members)),
        rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }

  Work all_reduce(const Tensor& data) override {
    std::vector<TransferRound> rounds;
    add_reduce_scatter(rounds, flat(data));
    add_all_gather(rounds, flat(data));
    return start(std::move(rounds));
  }

  Work reduce_scatter(const Tensor& data) override {
    std::vector<TransferRound> rounds;
    add_reduce_scatter(rounds, in_equal_parts(data));
    return start(std::move(rounds));
  }

  Work all_gather(const Tensor& data) override {
    std::vector<TransferRound> rounds;
    add_all_gather(rounds, in_equal_parts(data));
    return start(std::move(rounds));
  }

  Work exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    return start({TransferRound{on_wire(sends), on_wire(receives), {}}});
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<int>& ranks) override {
    const auto mine = std::ranges::find(ranks, rank_);
    if (mine == ranks.end()) {
      throw failure("rank {} made a group that it is not in", rank_);
    }
    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int rank) { return members_.at(rank); });
    return std::make_unique<WireCommunicator>(channels_, channel_, members,
                                              static_cast<int>(mine - ranks.begin()));
  }

  std::unique_ptr<Communicator> on_channel(Channel channel) override {
    return std::make_unique<WireCommunicator>(channels_, channel, members_, rank_);
  }

 private:
  static Tensor flat(const Tensor& data) {
    require_contiguous_buffer(data);
    if (!data.is_cpu()) {
      throw failure("a host transport was given a tensor on {}", data.device().str());
    }
    return data.view(-1);
  }

  Tensor in_equal_parts(const Tensor& data) const {
    require_equal_parts(data, size());
    return flat(data);
  }

  std::vector<Message> on_wire(std::vector<Message> messages) const {
    for (Message& message : messages) {
      require_other_rank(message.peer, rank_);
      message = {members_.at(message.peer), flat(message.data)};
    }
    return messages;
  }

  // The rank that is `steps` places before this one in the ring.
  int behind(int steps) const { return (rank_ - steps + 2 * size()) % size(); }

  Tensor part(const Tensor& data, int index) const {
    const Range range = split(data.numel(), {index, size()});
    return data.slice(0, range.begin, range.end);
  }

  TransferRound pass_on(const Tensor& outgoing, const Tensor& incoming) const {
    return {{{members_[behind(-1)], outgoing}}, {{members_[behind(1)], incoming}}, {}};
  }

  void add_reduce_scatter(std::vector<TransferRound>& rounds, const Tensor& data) const {
    const auto add = adder_for(data.scalar_type());
    const Tensor inbox = open_.inbox.view(data.scalar_type());
    const int64_t piece = inbox.numel();
    for (int64_t start = 0; start < ceil_div(data.numel(), size()); start += piece) {
      for (int step = 1; step < size(); ++step) {
        const Tensor sums = part(data, behind(step + 1)).slice(0, start, start + piece);
        const Tensor terms = inbox.slice(0, 0, sums.numel());
        rounds.push_back(pass_on(part(data, behind(step)).slice(0, start, start + piece), terms));
        rounds.back().then = [add, sums, terms] { add(sums, terms); };
      }
    }
  }

  void add_all_gather(std::vector<TransferRound>& rounds, const Tensor& data) const {
    for (int step = 1; step < size(); ++step) {
      rounds.push_back(pass_on(part(data, behind(step - 1)), part(data, behind(step))));
    }
  }

  Work start(std::vector<TransferRound> rounds) {
    if (rounds.empty()) {
      return {};
    }
    return Work(
        [queue = open_.queue, ticket = open_.queue->push(std::move(rounds))] { queue->wait(ticket); });
  }

  std::shared_ptr<ChannelQueues> channels_;
  Channel channel_;
  const ChannelQueues::Open& open_;
  std::vector<int> members_;
  int rank_;
};

}  // namespace

std::unique_ptr<Communicator> communicator_over(std::shared_ptr<Wire> wire) {
  std::vector<int> members(wire->size());
  std::iota(members.begin(), members.end(), 0);
  const int rank = wire->rank();
  return std::make_unique<WireCommunicator>(std::make_shared<ChannelQueues>(ChannelQueues{std::move(wire)}),
                                            Channel::training, members, rank);
}

}  // namespace braid::parallel
