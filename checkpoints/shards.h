// One shard file: writing it, and checking it. Nothing here communicates.
#pragma once

#include "checkpoints/manifest.h"
#include "checkpoints/snapshot.h"
#include "support/checksum.h"
#include "support/files.h"
#include "support/units.h"

namespace braid {

/// Shards are written, read and sent in parts of this size, which stay in the cache and need no planning.
inline constexpr int64_t chunk_bytes = mebibyte;

/// Writes a new file, and works out its checksum on the way.
class ShardWriter {
 public:
  explicit ShardWriter(const std::filesystem::path& path) : file_(path, File::Mode::create) {}

  void write(std::span<const std::byte> bytes);
  /// Makes the file durable, and gives its checksum.
  std::string finish();

 private:
  File file_;
  Checksum checksum_;
  int64_t unsent_bytes_ = 0;
};

/// The pieces that a rank owns, in the order of its runs.
std::vector<Manifest::StoredPiece> owned_pieces(const Layout& layout, int rank);

struct WrittenShard {
  int64_t bytes = 0;
  std::string checksum;
  std::string
      ruined;  ///< The tensor, if there is one, whose values were not fit to save. Writing stopped there.
};

/// Writes and syncs `rank`'s file. Of the manifest, it needs the id and the fields.
WrittenShard write_shard(const std::filesystem::path& folder, const Manifest& manifest, const Layout& layout,
                         int rank, const Runs& runs);

/// Each throws unless the file in `folder` is as the manifest has it.
void check_size(const std::filesystem::path& folder, const Manifest::Shard& shard);
void check_content(const std::filesystem::path& folder, const Manifest::Shard& shard);

}  // namespace braid
