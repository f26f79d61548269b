// Writes a new shard to a disk or a bucket.
#pragma once

#include <filesystem>
#include <memory>
#include <span>

namespace braid::checkpoints {

/// Takes a shard's bytes in order, and computes its checksum as it goes.
class ShardWriter {
 public:
  ShardWriter() = default;
  ShardWriter(const ShardWriter&) = delete;
  ShardWriter& operator=(const ShardWriter&) = delete;
  virtual ~ShardWriter() = default;

  virtual void write(std::span<const std::byte> bytes) = 0;
  /// Makes the shard durable, and gives its checksum.
  virtual std::string finish() = 0;
};

/// For a shard that will have that size.
std::unique_ptr<ShardWriter> create_shard(const std::filesystem::path& path, int64_t bytes);

}  // namespace braid::checkpoints
