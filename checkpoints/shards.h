// Between a rank's state and the shard files of one checkpoint. Nothing here communicates.
#pragma once

#include "checkpoints/manifest.h"

namespace braid {

/// Fills in the manifest's shapes and shards: each rank's file holds the pieces that the rank owns.
void list_shards(Manifest& manifest, const Layout& layout);

/// Writes and syncs `rank`'s file, and returns its size. A state that is not finite is refused.
int64_t write_shard(const std::filesystem::path& folder, const Manifest& manifest, const Layout& layout,
                    int rank, const TrainState& state);

/// Reads what `rank` holds under `layout` from whichever files have it.
TrainState read_state(const std::filesystem::path& folder, const Manifest& manifest, const Layout& layout,
                      int rank, at::Device device);

}  // namespace braid
