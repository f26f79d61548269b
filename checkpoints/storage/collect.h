// `braid checkpoint collect`: gathers the shards of a checkpoint from the nodes into one folder.
#pragma once

#include "checkpoints/storage/folder.h"
#include "checkpoints/storage/inspection.h"

namespace braid::checkpoints {

/// Copies an intact checkpoint into the folder `target` of rank 0, where it needs no other node. Collective.
void collect(const CheckpointInfo& found, const StorageView& storage, const std::filesystem::path& target);

/// The same, into a draft in `folder`, which it seals. Only rank 0 has a folder. Collective.
void copy_to_draft(const CheckpointInfo& found, const StorageView& storage, const Folder* folder,
                   const std::filesystem::path& draft);

}  // namespace braid::checkpoints
