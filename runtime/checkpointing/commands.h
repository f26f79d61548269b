// `braid checkpoint`. Each command is collective, and sees the folders of all the nodes that it was launched
// on.
#pragma once

#include <filesystem>

#include "parallel/comm/communicator.h"

namespace braid {

void list_checkpoints(const std::filesystem::path& path, bool as_json, Communicator& world);

/// Reads every copy of every file. It throws if any is damaged, or a checkpoint is not whole.
void verify_checkpoints(const std::filesystem::path& path, Communicator& world);

/// Gathers the newest checkpoint, or the one that `path` names, into `target` on rank 0's node.
void collect_checkpoint(const std::filesystem::path& path, const std::filesystem::path& target,
                        Communicator& world);

}  // namespace braid
