#include "checkpoints/format/block_checksums.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

constexpr int64_t checked_block_bytes = 256 * kibibyte;
constexpr int64_t block_digits = 16;
constexpr int64_t max_version_bytes = 1024;

fs::path checksums_beside(const fs::path& url) { return url.string() + ".blocks"; }

// The file's first line, which ties the rest to one shard.
std::string seal_of(const std::string& shard_checksum, std::string_view rest) {
  return checksum_of(shard_checksum + checksum_of(rest)) + "\n";
}

}  // namespace

void BlockChecksums::add(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const size_t count = std::min<size_t>(bytes.size(), checked_block_bytes - filled_);
    block_->add(bytes.first(count));
    bytes = bytes.subspan(count);
    filled_ += count;
    if (filled_ == checked_block_bytes) {
      end_block();
    }
  }
}

void BlockChecksums::end_block() {
  digits_ += block_->text().substr(0, block_digits);
  block_ = std::make_unique<Checksum>();
  filled_ = 0;
}

void BlockChecksums::save(const fs::path& url, const std::string& checksum, const std::string& version) {
  if (filled_ > 0) {
    end_block();
  }
  const std::string rest = digits_ + "\n" + version;
  const std::string text = seal_of(checksum, rest) + rest;
  ObjectWriter writer(checksums_beside(url), std::ssize(text));
  writer.write(std::as_bytes(std::span(text)));
  writer.finish();
}

// Another tool may have uploaded the checkpoint without that file, or copied it with new versions.
CheckedShard open_shard(const fs::path& folder, const Manifest::Shard& shard) {
  const fs::path path = folder / shard.file;
  if (!is_in_bucket(path)) {
    return {.reader = open_reader(path)};
  }
  auto reader = std::make_unique<ObjectReader>(path);
  const int64_t count = ceil_div(reader->size(), checked_block_bytes) * block_digits;
  const auto object = object_store().stat(checksums_beside(path));
  const std::string text =
      object ? bytes_at(ObjectReader(checksums_beside(path), *object), 0, count + max_version_bytes) : "";
  const std::string rest = text.substr(std::min(text.size(), Checksum::digits + 1));
  if (!text.starts_with(seal_of(shard.checksum, rest)) || std::cmp_not_equal(rest.find('\n'), count)) {
    return {.reader = std::move(reader)};
  }
  const auto is_intact = [rest](int64_t block, std::span<const std::byte> bytes) {
    Checksum checksum;
    checksum.add(bytes);
    return checksum.text().starts_with(std::string_view(rest).substr(block * block_digits, block_digits));
  };
  reader->check_with({.block_bytes = checked_block_bytes, .is_intact = is_intact});
  const bool is_as_uploaded = rest.substr(count + 1) == reader->version();
  return {.reader = std::move(reader), .is_as_uploaded = is_as_uploaded};
}

}  // namespace braid::checkpoints
