// `braid checkpoint`. Each command is collective, and sees the folders of all the nodes that it was launched
// on.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "parallel/comm/communicator.h"

namespace braid {

struct CheckpointPath {
  std::filesystem::path folder;    ///< Of checkpoints, or one of them.
  std::optional<std::string> run;  ///< To leave out the others.
};

void list_checkpoints(const CheckpointPath& where, bool as_json, Communicator& world);

/// Reads every copy of every file. It throws if any is damaged, or a checkpoint is not whole.
void verify_checkpoints(const CheckpointPath& where, Communicator& world);

/// Gathers the newest checkpoint, or the one that `where` names, into `target` on rank 0's node.
void collect_checkpoint(const CheckpointPath& where, const std::filesystem::path& target,
                        Communicator& world);

}  // namespace braid
