// `braid doctor`: whether the machines are fit to train on.
#pragma once

#include <filesystem>

#include "parallel/comm/communicator.h"

namespace braid::cli {

/// Collective. Rank 0 prints each node's findings. It then throws if any is worse than a warning.
void doctor(const std::filesystem::path& folder, parallel::Communicator& world);

}  // namespace braid::cli
