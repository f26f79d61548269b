// Which site gets a copy of which shard.
#pragma once

#include "checkpoints/storage/inspection.h"
#include "checkpoints/storage/shard_replicator.h"

namespace braid {

/// For a new checkpoint, with one shard from each of the ranks `writers`. Each is kept on its own site and
/// those that follow it, passing over the `excluded` ones.
std::vector<Delivery> replication(const std::vector<int>& writers, int replicas, const Storage& storage,
                                  const std::set<int>& excluded);

/// For a whole checkpoint that lacks copies. Each goes to the site that has least of that checkpoint. The
/// copies on `excluded` sites do not count, and those get none.
std::vector<Delivery> restoration(const CheckpointInfo& found, int replicas, const Storage& storage,
                                  const std::set<int>& excluded);

}  // namespace braid
