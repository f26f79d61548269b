// `braid checkpoint collect`: gathers the shards of a checkpoint from the nodes into one folder.
#pragma once

#include "checkpoints/storage/folder.h"
#include "checkpoints/storage/inspection.h"

namespace braid::checkpoints {

/// Copies an intact checkpoint into the folder `target` of rank 0 or of a bucket, where it needs no other
/// node. Collective.
void collect(const CheckpointInfo& found, const StorageView& storage, const std::filesystem::path& target);

struct DraftTarget {
  Folder* folder = nullptr;    ///< Only rank 0 has it.
  std::filesystem::path path;  ///< Of that folder.
  std::filesystem::path draft;
};

/// The same, into a draft, which it seals. Collective.
void copy_to_draft(const CheckpointInfo& found, const StorageView& storage, const DraftTarget& target);

}  // namespace braid::checkpoints
