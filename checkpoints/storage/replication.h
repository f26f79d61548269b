// Replication of shards on node-local storage: which site gets a copy of which shard, and the copying.
#pragma once

#include "checkpoints/format/shards.h"
#include "checkpoints/storage/inspection.h"

namespace braid::checkpoints {

/// One shard to copy from one rank to another, or to the same rank.
struct ShardTransfer {
  int shard = 0;
  int from = 0;
  int to = 0;
};

/// For a new checkpoint, with one shard from each of the ranks `writers`. Each is kept on its own site and
/// those that follow it, skipping the `excluded` ones.
std::vector<ShardTransfer> plan_replication(const std::vector<int>& writers, int replicas,
                                            const StorageView& storage, const std::set<int>& excluded);

/// For an intact checkpoint that has too few replicas. Each goes to the site that has least of that
/// checkpoint. The copies on `excluded` sites do not count, and those get none.
std::vector<ShardTransfer> plan_repair(const CheckpointInfo& found, int replicas, const StorageView& storage,
                                       const std::set<int>& excluded);

struct ReplicationFolders {
  std::filesystem::path source;  ///< This rank's folder to read from, and the one to write to.
  std::filesystem::path target;
  const ShardImage* own_shard = nullptr;  ///< If given, it is all that this rank sends, in place of a file.
};

/// Copies files over the network. On return they are durable, and have their checksums. Collective, with the
/// same deliveries on each rank. An error on any rank is thrown on all, and as a `RankError` only if the
/// receivers could not write.
void transfer_shards(const std::vector<ShardTransfer>& transfers, const std::vector<Manifest::Shard>& shards,
                     const ReplicationFolders& folders, parallel::Communicator& group);

}  // namespace braid::checkpoints
