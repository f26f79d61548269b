#include "checkpoints/format/shard_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "checkpoints/format/block_checksums.h"
#include "support/heartbeat.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

// It bypasses the page cache where the file system allows, as filling the cache can take ten times the
// processor time, which training would lose.
class DiskShardWriter final : public ShardWriter {
 public:
  explicit DiskShardWriter(const fs::path& path) : file_(path, File::Mode::create) {}

  void write(std::span<const std::byte> bytes) override {
    checksum_.add(bytes);
    while (!bytes.empty()) {
      const size_t count = std::min(bytes.size(), block_->bytes.size() - filled_);
      std::copy_n(bytes.begin(), count, block_->bytes.begin() + filled_);
      bytes = bytes.subspan(count);
      filled_ += count;
      if (filled_ == block_->bytes.size()) {
        write_block();
      }
    }
  }

  std::string finish() override {
    file_.write(std::span(block_->bytes).first(filled_));
    file_.sync();
    return checksum_.text();
  }

 private:
  // Direct writes must be aligned in memory and in the file.
  struct alignas(4096) Block {
    std::array<std::byte, 4 * mebibyte> bytes;
  };

  bool set_direct(bool is_direct) const {
    return ::fcntl(file_.descriptor(), F_SETFL, is_direct ? O_DIRECT : 0) == 0;
  }

  // Whatever the direct write leaves is written in the usual way, which also reports any error.
  void write_block() {
    const std::span<const std::byte> bytes(block_->bytes.data(), std::exchange(filled_, 0));
    ssize_t written = 0;
    if (set_direct(true)) {
      written = std::max<ssize_t>(0, ::write(file_.descriptor(), bytes.data(), bytes.size()));
      set_direct(false);
      mark_progress();
    }
    if (written == std::ssize(bytes)) {
      return;
    }
    file_.write(bytes.subspan(written));
    file_.start_sync();
  }

  File file_;
  Checksum checksum_;
  std::unique_ptr<Block> block_ = std::make_unique_for_overwrite<Block>();
  size_t filled_ = 0;
};

class BucketShardWriter final : public ShardWriter {
 public:
  BucketShardWriter(const fs::path& url, int64_t bytes) : url_(url), object_(url, bytes) {}

  void write(std::span<const std::byte> bytes) override {
    checksum_.add(bytes);
    blocks_.add(bytes);
    object_.write(bytes);
  }

  std::string finish() override {
    blocks_.save(url_, checksum_.text(), object_.finish());
    return checksum_.text();
  }

 private:
  fs::path url_;
  ObjectWriter object_;
  Checksum checksum_;
  BlockChecksums blocks_;
};

}  // namespace

std::unique_ptr<ShardWriter> create_shard(const fs::path& path, int64_t bytes) {
  if (is_in_bucket(path)) {
    return std::make_unique<BucketShardWriter>(path, bytes);
  }
  return std::make_unique<DiskShardWriter>(path);
}

}  // namespace braid::checkpoints
