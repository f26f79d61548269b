#include "checkpoints/storage/replication.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

#include "parallel/comm/agreement.h"
#include "support/first_error.h"

namespace braid {
namespace {

// What one rank does in one round.
struct Turn {
  const Delivery* outgoing = nullptr;
  const Delivery* incoming = nullptr;
};

// Each delivery goes in the first round in which its sender sends no other, and its receiver receives none.
std::map<int, Turn> turns_of(int rank, const std::vector<Delivery>& deliveries) {
  std::set<std::pair<int, int>> sending;
  std::set<std::pair<int, int>> receiving;
  std::map<int, Turn> turns;
  for (const Delivery& delivery : deliveries) {
    int round = 0;
    while (sending.contains({round, delivery.from}) || receiving.contains({round, delivery.to})) {
      ++round;
    }
    sending.emplace(round, delivery.from);
    receiving.emplace(round, delivery.to);
    if (delivery.from == rank) {
      turns[round].outgoing = &delivery;
    }
    if (delivery.to == rank) {
      turns[round].incoming = &delivery;
    }
  }
  return turns;
}

std::span<std::byte> chunk_bytes_of(const at::Tensor& chunk) {
  return {static_cast<std::byte*>(chunk.data_ptr()), chunk.nbytes()};
}

class ShardReplicator {
 public:
  ShardReplicator(const std::vector<Manifest::Shard>& shards, const ReplicationFolders& folders,
                  Communicator& group)
      : shards_(shards), folders_(folders), group_(group) {}

  void take(const Turn& turn) {
    const auto [outgoing, incoming] = turn;
    const int64_t to_send = outgoing != nullptr ? shards_[outgoing->shard].bytes : 0;
    const int64_t to_receive = incoming != nullptr ? shards_[incoming->shard].bytes : 0;
    std::optional<File> source;
    std::optional<ShardWriter> target;
    if (to_send > 0 && folders_.own_shard == nullptr) {
      reading_.attempt(
          [&] { source.emplace(folders_.source / shards_[outgoing->shard].file, File::Mode::read); });
    }
    if (to_receive > 0) {
      writing_.attempt([&] { target.emplace(folders_.target / shards_[incoming->shard].file); });
    }

    for (int64_t start = 0; start < std::max(to_send, to_receive); start += chunk_bytes) {
      std::vector<Message> sends;
      std::vector<Message> receives;
      if (start < to_send) {
        sends = {{outgoing->to, outbox_.slice(0, 0, to_send - start)}};
        const std::span<std::byte> bytes = chunk_bytes_of(sends[0].data);
        reading_.attempt([&] {
          if (source) {
            source->read(start, bytes);
          } else {
            folders_.own_shard->read(start, bytes);
          }
        });
      }
      if (start < to_receive) {
        receives = {{incoming->from, inbox_.slice(0, 0, to_receive - start)}};
      }
      if (outgoing == incoming) {
        receives = sends;
      } else {
        group_.exchange(sends, receives).wait();
      }
      if (start < to_receive) {
        writing_.attempt([&] { target->write(chunk_bytes_of(receives[0].data)); });
      }
    }

    if (to_receive == 0) {
      return;
    }
    const Manifest::Shard& shard = shards_[incoming->shard];
    bool is_wrong = false;
    writing_.attempt([&] { is_wrong = target->finish() != shard.checksum; });
    checking_.attempt([&] {
      if (!is_wrong) {
        return;
      }
      throw failure("rank {}'s copy of {} has the wrong checksum", incoming->from, shard.file);
    });
  }

  // A failure to read also spoils a checksum, so it comes first.
  void agree() const {
    try {
      together(group_, [&] { reading_.rethrow(); });
      together(group_, [&] { checking_.rethrow(); });
    } catch (const RankError& error) {
      throw AgreedError(error.status(), error.what());
    }
    together(group_, [&] { writing_.rethrow(); });
  }

 private:
  const std::vector<Manifest::Shard>& shards_;
  const ReplicationFolders& folders_;
  Communicator& group_;
  at::Tensor outbox_ = at::empty({chunk_bytes}, at::kByte);
  at::Tensor inbox_ = at::empty({chunk_bytes}, at::kByte);
  FirstError reading_;
  FirstError checking_;
  FirstError writing_;
};

}  // namespace

std::vector<Delivery> replication(const std::vector<int>& writers, int replicas, const Storage& storage,
                                  const std::set<int>& excluded) {
  std::vector<int> sites;
  for (int site = 0; site < storage.site_count(); ++site) {
    if (!excluded.contains(site)) {
      sites.push_back(site);
    }
  }
  std::vector<Delivery> deliveries;
  std::vector<int> received(storage.site_count());
  for (int hop = 0; hop < std::min<int64_t>(replicas, std::ssize(sites)); ++hop) {
    for (int shard = 0; shard < std::ssize(writers); ++shard) {
      const int own = storage.site_of(writers[shard]);
      const int site = sites[(std::ranges::lower_bound(sites, own) - sites.begin() + hop) % sites.size()];
      if (site != own) {
        deliveries.push_back({shard, writers[shard], storage.rank_for(site, received[site]++)});
      }
    }
  }
  return deliveries;
}

std::vector<Delivery> restoration(const CheckpointInfo& found, int replicas, const Storage& storage,
                                  const std::set<int>& excluded) {
  replicas = std::min(replicas, storage.site_count() - static_cast<int>(excluded.size()));
  std::vector<int64_t> load(storage.site_count());
  for (size_t shard = 0; shard < found.holders.size(); ++shard) {
    for (const int site : found.holders[shard]) {
      load[site] += found.manifest.shards[shard].bytes;
    }
  }
  std::vector<Delivery> deliveries;
  for (int shard = 0; shard < std::ssize(found.holders); ++shard) {
    const std::vector<int>& sources = found.holders[shard];
    std::vector<int64_t> open = load;
    for (const int site : sources) {
      open[site] = INT64_MAX;
    }
    for (const int site : excluded) {
      open[site] = INT64_MAX;
    }
    auto copies = std::ranges::count_if(sources, [&](int site) { return !excluded.contains(site); });
    for (; copies < replicas; ++copies) {
      const auto site = static_cast<int>(std::ranges::min_element(open) - open.begin());
      open[site] = INT64_MAX;
      load[site] += found.manifest.shards[shard].bytes;
      deliveries.push_back(
          {shard, storage.rank_for(sources[shard % sources.size()], shard), storage.rank_for(site, shard)});
    }
  }
  return deliveries;
}

void deliver(const std::vector<Delivery>& deliveries, const std::vector<Manifest::Shard>& shards,
             const ReplicationFolders& folders, Communicator& group) {
  if (deliveries.empty()) {
    return;
  }
  ShardReplicator replicator(shards, folders, group);
  for (const auto& [round, turn] : turns_of(group.rank(), deliveries)) {
    replicator.take(turn);
  }
  replicator.agree();
}

}  // namespace braid
