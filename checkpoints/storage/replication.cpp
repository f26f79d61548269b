#include "checkpoints/storage/replication.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

#include "checkpoints/format/shard_writer.h"
#include "parallel/comm/agreement.h"
#include "support/first_error.h"

namespace braid::checkpoints {
namespace {

// What one rank does in one round.
struct TransferRound {
  const ShardTransfer* outgoing = nullptr;
  const ShardTransfer* incoming = nullptr;
};

// Each delivery goes in the first round in which its sender sends no other, and its receiver receives none.
std::map<int, TransferRound> rounds_of(int rank, const std::vector<ShardTransfer>& transfers) {
  std::set<std::pair<int, int>> sending;
  std::set<std::pair<int, int>> receiving;
  std::map<int, TransferRound> rounds;
  for (const ShardTransfer& transfer : transfers) {
    int round = 0;
    while (sending.contains({round, transfer.from}) || receiving.contains({round, transfer.to})) {
      ++round;
    }
    sending.emplace(round, transfer.from);
    receiving.emplace(round, transfer.to);
    if (transfer.from == rank) {
      rounds[round].outgoing = &transfer;
    }
    if (transfer.to == rank) {
      rounds[round].incoming = &transfer;
    }
  }
  return rounds;
}

std::span<std::byte> chunk_bytes_of(const at::Tensor& chunk) {
  return {static_cast<std::byte*>(chunk.data_ptr()), chunk.nbytes()};
}

at::Tensor page_aligned_chunk() {
  constexpr int64_t page = 4096;
  const at::Tensor memory = at::empty({chunk_bytes + page}, at::kByte);
  return memory.narrow(0, page - reinterpret_cast<intptr_t>(memory.data_ptr()) % page, chunk_bytes);
}

class ShardReplicator {
 public:
  ShardReplicator(const std::vector<Manifest::Shard>& shards, const ReplicationFolders& folders,
                  parallel::Communicator& group)
      : shards_(shards), folders_(folders), group_(group) {}

  void take(const TransferRound& transfers_of_round) {
    const auto [outgoing, incoming] = transfers_of_round;
    const int64_t to_send = outgoing != nullptr ? shards_[outgoing->shard].bytes : 0;
    const int64_t to_receive = incoming != nullptr ? shards_[incoming->shard].bytes : 0;
    std::unique_ptr<Reader> source;
    std::unique_ptr<ShardWriter> target;
    if (to_send > 0 && folders_.own_shard == nullptr) {
      reading_.attempt([&] {
        source = open_reader(folders_.source / shards_[outgoing->shard].file);
        source->will_read({0, std::min(to_send, source->size())});
      });
    }
    if (to_receive > 0) {
      writing_.attempt(
          [&] { target = create_shard(folders_.target / shards_[incoming->shard].file, to_receive); });
    }

    for (int64_t start = 0; start < std::max(to_send, to_receive); start += chunk_bytes) {
      if (outgoing == incoming && (reading_.has_error() || writing_.has_error())) {
        return;  // No other rank waits for it.
      }
      std::vector<parallel::Message> sends;
      std::vector<parallel::Message> receives;
      if (start < to_send) {
        sends = {{outgoing->to, send_buffer_.slice(0, 0, to_send - start)}};
        const std::span<std::byte> bytes = chunk_bytes_of(sends[0].data);
        reading_.attempt([&] {
          // Filling the page cache would take processor time from training.
          if (const auto* file = dynamic_cast<const File*>(source.get());
              file != nullptr && is_in_bucket(folders_.target)) {
            file->read_uncached(start, bytes);
          } else if (source) {
            source->read(start, bytes);
          } else {
            folders_.own_shard->read(start, bytes);
          }
        });
      }
      if (start < to_receive) {
        receives = {{incoming->from, receive_buffer_.slice(0, 0, to_receive - start)}};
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
      with_synced_errors(group_, [&] { reading_.rethrow(); });
      with_synced_errors(group_, [&] { checking_.rethrow(); });
    } catch (const parallel::RankError& error) {
      throw AgreedError(error.status(), error.what());
    }
    with_synced_errors(group_, [&] { writing_.rethrow(); });
  }

 private:
  const std::vector<Manifest::Shard>& shards_;
  const ReplicationFolders& folders_;
  parallel::Communicator& group_;
  at::Tensor send_buffer_ = page_aligned_chunk();
  at::Tensor receive_buffer_ = at::empty({chunk_bytes}, at::kByte);
  FirstError reading_;
  FirstError checking_;
  FirstError writing_;
};

}  // namespace

std::vector<ShardTransfer> plan_replication(const std::vector<int>& writers, int replicas,
                                            const StorageView& storage, const std::set<int>& excluded) {
  std::vector<int> sites;
  for (int site = 0; site < storage.site_count(); ++site) {
    if (!excluded.contains(site)) {
      sites.push_back(site);
    }
  }
  std::vector<ShardTransfer> transfers;
  std::vector<int> received(storage.site_count());
  for (int hop = 0; hop < std::min<int64_t>(replicas, std::ssize(sites)); ++hop) {
    for (int shard = 0; shard < std::ssize(writers); ++shard) {
      const int own = storage.site_of(writers[shard]);
      const int site = sites[(std::ranges::lower_bound(sites, own) - sites.begin() + hop) % sites.size()];
      if (site != own) {
        transfers.push_back({shard, writers[shard], storage.rank_for(site, received[site]++)});
      }
    }
  }
  return transfers;
}

std::vector<ShardTransfer> plan_repair(const CheckpointInfo& found, int replicas, const StorageView& storage,
                                       const std::set<int>& excluded) {
  replicas = std::min(replicas, storage.site_count() - static_cast<int>(excluded.size()));
  std::vector<int64_t> load(storage.site_count());
  for (size_t shard = 0; shard < found.holders.size(); ++shard) {
    for (const int site : found.holders[shard]) {
      load[site] += found.manifest.shards[shard].bytes;
    }
  }
  std::vector<ShardTransfer> transfers;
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
      transfers.push_back(
          {shard, storage.rank_for(sources[shard % sources.size()], shard), storage.rank_for(site, shard)});
    }
  }
  return transfers;
}

void transfer_shards(const std::vector<ShardTransfer>& transfers, const std::vector<Manifest::Shard>& shards,
                     const ReplicationFolders& folders, parallel::Communicator& group) {
  if (transfers.empty()) {
    return;
  }
  ShardReplicator replicator(shards, folders, group);
  for (const auto& [round, transfers_of_round] : rounds_of(group.rank(), transfers)) {
    replicator.take(transfers_of_round);
  }
  replicator.agree();
}

}  // namespace braid::checkpoints
