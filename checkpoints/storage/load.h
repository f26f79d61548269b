#pragma once

#include <span>

#include "checkpoints/storage/inspection.h"
#include "parallel/train_state.h"

namespace braid {

/// Fills `slots`, which are laid out for this rank, with as many of a whole checkpoint's, whatever plan
/// wrote it. What its own site lacks, a rank is sent by one that has it, and nothing is written to any disk.
/// Collective. An error on any rank is thrown on all.
void load_slots(std::span<Shards> slots, const Layout& layout, const CheckpointInfo& found,
                const Storage& storage);

/// The files that an intact checkpoint embeds. It may have none. Collective.
FileSet load_files(const CheckpointInfo& found, const Storage& storage);

}  // namespace braid
