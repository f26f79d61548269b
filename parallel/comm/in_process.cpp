#include "parallel/comm/in_process.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "parallel/comm/wire.h"
#include "support/error.h"

namespace braid::parallel {
namespace {

// The sends that one rank has posted to another. The receiver copies straight from the sender's buffer.
struct Mailbox {
  std::mutex mutex;
  std::deque<std::span<const std::byte>> offered;
};

struct Hub {
  explicit Hub(int ranks) : size(ranks), mailboxes(static_cast<size_t>(ranks) * ranks), left(ranks) {}
  Mailbox& mailbox(Channel channel, int from, int to) { return mailboxes[from * size + to][channel]; }

  int size;
  std::vector<ByChannel<Mailbox>> mailboxes;
  std::vector<std::atomic<bool>> left;
  std::atomic<bool> aborted = false;
};

class ThreadWire final : public Wire {
 public:
  ThreadWire(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return hub_->size; }

  void send(Channel channel, int peer, std::span<const std::byte> bytes) override {
    Mailbox& mailbox = hub_->mailbox(channel, rank_, peer);
    const std::scoped_lock lock(mailbox.mutex);
    mailbox.offered.push_back(bytes);
    sending_[channel].push_back(peer);
  }

  void receive(Channel channel, int peer, std::span<std::byte> bytes) override {
    receiving_[channel][peer].push_back(bytes);
  }

  bool progress(Channel channel) override {
    if (hub_->aborted) {
      throw PeerFailure("another rank has failed");
    }
    for (auto& [peer, buffers] : receiving_[channel]) {
      const bool had_left = hub_->left[peer];
      take_offers(channel, peer, buffers);
      if (had_left && !buffers.empty()) {
        throw failure("rank {} ended without sending to rank {}", peer, rank_);
      }
    }
    std::erase_if(receiving_[channel], [](const auto& entry) { return entry.second.empty(); });
    std::erase_if(sending_[channel], [&](int peer) {
      const bool had_left = hub_->left[peer];
      Mailbox& mailbox = hub_->mailbox(channel, rank_, peer);
      const std::scoped_lock lock(mailbox.mutex);
      if (had_left && !mailbox.offered.empty()) {
        throw failure("rank {} ended without receiving from rank {}", peer, rank_);
      }
      return mailbox.offered.empty();
    });
    return receiving_[channel].empty() && sending_[channel].empty();
  }

 private:
  void take_offers(Channel channel, int peer, std::deque<std::span<std::byte>>& buffers) {
    Mailbox& mailbox = hub_->mailbox(channel, peer, rank_);
    const std::scoped_lock lock(mailbox.mutex);
    for (; !buffers.empty() && !mailbox.offered.empty(); buffers.pop_front(), mailbox.offered.pop_front()) {
      if (mailbox.offered.front().size() != buffers.front().size()) {
        size_mismatch(peer, rank_, buffers.front().size());
      }
      std::memcpy(buffers.front().data(), mailbox.offered.front().data(), buffers.front().size());
    }
  }

  std::shared_ptr<Hub> hub_;
  int rank_;
  ByChannel<std::vector<int>> sending_;
  ByChannel<std::map<int, std::deque<std::span<std::byte>>>> receiving_;
};

}  // namespace

void run_in_process(int ranks, const std::function<void(Communicator&)>& body) {
  const auto hub = std::make_shared<Hub>(ranks);
  // The groups outlive all the threads, and with them the buffers that a failed rank had offered.
  std::vector<std::unique_ptr<Communicator>> groups;
  groups.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    groups.push_back(communicator_over(std::make_shared<ThreadWire>(hub, rank)));
  }

  std::exception_ptr cause;
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  std::once_flag first_failure;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        at::init_num_threads();
        body(*groups[rank]);
      } catch (...) {
        std::call_once(first_failure, [&] { cause = std::current_exception(); });
        hub->aborted = true;
      }
      hub->left[rank] = true;
    });
  }
  threads.clear();
  if (cause) {
    std::rethrow_exception(cause);
  }
}

std::unique_ptr<Communicator> single_rank_group() {
  return communicator_over(std::make_shared<ThreadWire>(std::make_shared<Hub>(1), 0));
}

}  // namespace braid::parallel
