// One shard file: writing it, and checking it. Nothing here communicates.
#pragma once

#include <memory>

#include "checkpoints/format/manifest.h"
#include "checkpoints/format/safetensors.h"
#include "checkpoints/format/snapshot.h"
#include "support/checksum.h"
#include "support/files.h"
#include "support/units.h"

namespace braid::checkpoints {

/// Shards are written, read and sent in parts of this size, which stay in the cache and need no planning.
inline constexpr int64_t chunk_bytes = mebibyte;

/// The pieces that a rank's shard holds, in the order of its runs. Those of frozen weights come last.
std::vector<Manifest::StoredPiece> owned_pieces(const Manifest& manifest, const parallel::Layout& layout,
                                                int rank);

/// The runs that follow `owned_buffers`, if the manifest has any frozen weights stored. They never change, so
/// they need no snapshot.
ShardBuffers frozen_buffers(const Manifest& manifest, const parallel::TrainState& state,
                            const parallel::Layout& layout, int rank);

struct WrittenShard {
  int64_t bytes = 0;
  std::string checksum;
  std::string non_finite;  ///< The first tensor with NaN or overflow, if any. Writing stopped there.
};

/// The bytes of one rank's shard file, as they lie in memory.
class ShardImage {
 public:
  /// It uses the manifest's id, fields, frozen sources and files.
  ShardImage(const Manifest& manifest, const parallel::Layout& layout, int rank, ShardBuffers buffers);

  /// Checks the values and computes the checksum. Given a path, it also writes and syncs the file.
  WrittenShard write(const std::optional<std::filesystem::path>& path) const;
  void read(int64_t offset, std::span<std::byte> bytes) const;

 private:
  std::vector<std::pair<std::string, TensorEntry>> tensors_;
  std::string header_;
  ShardBuffers buffers_;
  std::vector<int64_t> offsets_;  // Of each run in the file, and then of the end.
};

/// Each throws unless the file matches the manifest.
void check_size(const Reader& file, const Manifest::Shard& shard);
void check_content(const Reader& file, const Manifest::Shard& shard);

}  // namespace braid::checkpoints
