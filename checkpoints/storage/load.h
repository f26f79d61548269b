// Loads a checkpoint's tensors and embedded files, under any parallel plan.
#pragma once

#include <span>

#include "checkpoints/storage/inspection.h"
#include "parallel/train_state.h"

namespace braid::checkpoints {

/// Fills `slots`, which are laid out for this rank, from the first slots of an intact checkpoint, and
/// reshards them from whatever plan wrote it. Shards that a rank's own site lacks are sent by a rank that has
/// them, and nothing is written to disk. Collective. An error on any rank is thrown on all.
///
/// The layout must leave out the frozen weights that the checkpoint only refers to.
void load_slots(std::span<parallel::Shards> slots, const parallel::Layout& layout,
                const CheckpointInfo& found, const StorageView& storage);

/// The files that an intact checkpoint embeds. It may have none. Collective.
FileSet load_files(const CheckpointInfo& found, const StorageView& storage);

}  // namespace braid::checkpoints
