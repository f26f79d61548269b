#pragma once

#include "checkpoints/format/shards.h"
#include "parallel/comm/communicator.h"

namespace braid {

/// One shard's way from one rank to another, or to the same.
struct Delivery {
  int shard = 0;
  int from = 0;
  int to = 0;
};

struct ReplicationFolders {
  std::filesystem::path source;  ///< This rank's folder to read from, and the one to write to.
  std::filesystem::path target;
  const ShardImage* own_shard = nullptr;  ///< If given, it is all that this rank sends, in place of a file.
};

/// Copies files over the network. On return they are durable, and have their checksums. Collective, with the
/// same deliveries on each rank. An error on any rank is thrown on all, and as a `RankError` only if the
/// receivers could not write.
void deliver(const std::vector<Delivery>& deliveries, const std::vector<Manifest::Shard>& shards,
             const ReplicationFolders& folders, Communicator& group);

}  // namespace braid
