// The checksums of a shard's blocks, which a bucket holds beside it. With them, a load verifies just the
// ranges that it fetches.
#pragma once

#include "checkpoints/format/manifest.h"
#include "support/checksum.h"
#include "support/object_transfer.h"

namespace braid::checkpoints {

/// Takes a shard's bytes in order.
class BlockChecksums {
 public:
  void add(std::span<const std::byte> bytes);
  /// Writes them beside the object, whose checksum and version these are.
  void save(const std::filesystem::path& url, const std::string& checksum, const std::string& version);

 private:
  void end_block();

  std::string digits_;
  std::unique_ptr<Checksum> block_ = std::make_unique<Checksum>();
  size_t filled_ = 0;
};

struct CheckedShard {
  std::unique_ptr<Reader> reader;
  /// Each read is verified, and the object is the very one that was uploaded. So it need not be read first.
  bool is_as_uploaded = false;
};

/// A shard on any storage.
CheckedShard open_shard(const std::filesystem::path& folder, const Manifest::Shard& shard);

}  // namespace braid::checkpoints
