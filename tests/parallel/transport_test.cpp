#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <thread>

#include "helpers.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/all_to_all.h"
#include "ranks/ranks.h"
#include "runtime/engine/placement.h"

namespace braid::parallel {
namespace {

using at::Tensor;

thread_local at::Device device = at::kCPU;

// The group and the device are the ones that a job would have.
void on_devices(int ranks, const std::function<void(Communicator&)>& body) {
  on_ranks(ranks, [&](Communicator& host) {
    const runtime::DeviceAssignment placement = runtime::place_ranks(device_choice(), host);
    device = placement.device->id();
    body(*placement.world);
  });
}

// Small whole numbers, whose sums are exact in every type.
Tensor pattern(int64_t count, int rank, at::ScalarType type = at::kFloat) {
  return at::arange(count, at::kLong).mul(rank + 1).remainder(13).to(device, type);
}

Tensor sum_of_patterns(int64_t count, int ranks, at::ScalarType type = at::kFloat) {
  Tensor sum = at::zeros({count}, at::device(device).dtype(type));
  for (int rank = 0; rank < ranks; ++rank) {
    sum.add_(pattern(count, rank, type));
  }
  return sum;
}

// On one channel, these orders would deadlock or cross the messages.
TEST(Transport, ChannelsNeitherWaitForEachOtherNorMix) {
  on_devices(std::min(3, setting().most_ranks), [](Communicator& group) {
    const auto other = group.on_channel(Channel::saving);
    const Tensor first = pattern(300'001, group.rank()).cpu();
    const Tensor second = pattern(77, group.rank()).cpu();
    const Work early = group.rank() == 0 ? group.all_reduce(first) : Work();
    other->all_reduce(second).wait();
    (group.rank() == 0 ? early : group.all_reduce(first)).wait();
    EXPECT_TRUE(first.equal(sum_of_patterns(300'001, group.size()).cpu()));
    EXPECT_TRUE(second.equal(sum_of_patterns(77, group.size()).cpu()));

    const auto broadcast = [](Communicator& channel, const std::string& word) {
      for (int round = 0; round < 30; ++round) {
        const int root = round % channel.size();
        EXPECT_EQ(broadcast_text(channel, root, word + std::to_string(channel.rank())),
                  word + std::to_string(root));
      }
    };
    const std::jthread beside([&] { broadcast(*other, "saving"); });
    broadcast(group, "step");
  });
}

TEST(Transport, AllToAllDeliversUnevenAndEmptyParts) {
  for (const int ranks : {1, 2, setting().most_ranks}) {
    on_devices(ranks, [](Communicator& group) {
      const auto part = [](int from, int to) {
        return pattern(RandomKey(from).with(to).below(3) * (70'001 + from), 8 * from + to, at::kBFloat16);
      };
      std::vector<Tensor> outgoing;
      std::vector<Tensor> incoming;
      for (int peer = 0; peer < group.size(); ++peer) {
        outgoing.push_back(part(group.rank(), peer));
        incoming.push_back(part(peer, group.rank()).fill_(-1));
      }
      all_to_all(group, outgoing, incoming).wait();
      for (int peer = 0; peer < group.size(); ++peer) {
        EXPECT_TRUE(incoming[peer].equal(part(peer, group.rank()))) << "from rank " << peer;
      }
    });
  }
}

TEST(Transport, AllReduceSumsAnyLengthAndType) {
  for (const int ranks : {1, 2, std::min(3, setting().most_ranks), setting().most_ranks}) {
    on_devices(ranks, [](Communicator& group) {
      for (const at::ScalarType type : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
        for (const int64_t count : {0, 1, 7, 1000, group.size() <= 3 ? 2'500'001 : 100'003}) {
          const Tensor data = pattern(count, group.rank(), type);
          group.all_reduce(data).wait();
          EXPECT_TRUE(data.equal(sum_of_patterns(count, group.size(), type))) << count << " of " << type;
        }
      }
    });
  }
}

TEST(Transport, AllReduceGivesEveryRankTheSameBits) {
  on_devices(std::min(5, setting().most_ranks), [](Communicator& group) {
    const Tensor data = pattern(999, group.rank()).add(1).reciprocal();
    group.all_reduce(data).wait();
    const Tensor all = data.repeat({group.size(), 1});
    group.all_gather(all).wait();
    EXPECT_TRUE(all.eq(data).all().item<bool>());
  });
}

TEST(Transport, ReduceScatterAndAllGatherWorkInPlace) {
  on_devices(std::min(3, setting().most_ranks), [](Communicator& group) {
    constexpr int64_t part = 600'001;
    const Tensor data = pattern(group.size() * part, group.rank());
    const Tensor expected = sum_of_patterns(group.size() * part, group.size());
    group.reduce_scatter(data).wait();
    EXPECT_TRUE(data.chunk(group.size())[group.rank()].equal(expected.chunk(group.size())[group.rank()]));
    group.all_gather(data).wait();
    EXPECT_TRUE(data.equal(expected));
  });
}

TEST(Transport, PairedMessagesPassEachOtherAndKeepTheirOrder) {
  on_devices(2, [](Communicator& group) {
    const int peer = 1 - group.rank();
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (const int64_t count : {1'000'000, 3, 3, 0, 70'000}) {
      const auto label = static_cast<int>(sends.size()) * 2;
      sends.push_back({peer, at::full({count}, label + group.rank(), at::device(device).dtype(at::kInt))});
      receives.push_back({peer, at::full({count}, -1, at::device(device).dtype(at::kInt))});
    }
    group.exchange(sends, receives).wait();
    for (int index = 0; index < 5; ++index) {
      EXPECT_TRUE(receives[index].data.eq(index * 2 + peer).all().item<bool>());
    }
  });
}

TEST(Transport, CrossingGroupsShareOneQueueAndMayBeAwaitedInAnyOrder) {
  on_devices(6, [](Communicator& world) {
    const int row = world.rank() / 3;
    const int column = world.rank() % 3;
    const auto across = world.subgroup({3 * row, 3 * row + 1, 3 * row + 2});
    const auto down = world.subgroup({column + 3, column});
    EXPECT_EQ(down->rank(), 1 - row);
    std::vector<std::pair<Tensor, Work>> sums;
    for (int index = 0; index < 20; ++index) {
      Communicator& group = index % 2 == 0 ? *across : *down;
      const Tensor data = pattern(5000 + index, group.rank());
      sums.emplace_back(data, group.all_reduce(data));
    }
    for (int index = 19; index >= 0; --index) {
      sums[index].second.wait();
      EXPECT_TRUE(sums[index].first.equal(sum_of_patterns(5000 + index, index % 2 == 0 ? 3 : 2)));
    }
  });
}

TEST(Transport, ABufferLivesUntilItsTransferEnds) {
  on_devices(2, [](Communicator& group) {
    const Tensor inbox = at::zeros({500'000}, at::device(device));
    const Work transfer =
        group.exchange({{1 - group.rank(), pattern(500'000, group.rank())}}, {{1 - group.rank(), inbox}});
    const Tensor would_reuse_its_memory = at::full({500'000}, -1.0F, at::device(device));
    transfer.wait();
    EXPECT_TRUE(inbox.equal(pattern(500'000, 1 - group.rank())));
  });
}

TEST(Agreement, TextOfAnyLengthReachesEveryRank) {
  on_devices(3, [](Communicator& group) {
    EXPECT_EQ(gather_text(group, std::string(group.rank(), 'x')), (std::vector<std::string>{"", "x", "xx"}));
  });
}

TEST(Agreement, OneRanksErrorIsThrownOnAll) {
  on_devices(4, [](Communicator& group) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"on rank 2: cause 2"}, [&] {
      with_synced_errors(group, [&] {
        if (group.rank() >= 2) {
          throw bad_input("cause {}", group.rank());
        }
      });
    }));
  });
}

}  // namespace
}  // namespace braid::parallel
