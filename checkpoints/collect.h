#pragma once

#include "checkpoints/inspection.h"

namespace braid {

/// Copies a whole checkpoint into the folder `target` of rank 0, where it needs no other node. Collective.
void collect(const Found& found, const Storage& storage, const std::filesystem::path& target);

}  // namespace braid
