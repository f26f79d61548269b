// Reads a text file as a stream of UTF-8, whatever its compression and encoding, and reports errors in it by
// line and column.
#pragma once

#include <functional>
#include <utility>

#include "data/tokenizers/characters/utf8.h"
#include "support/encoding.h"
#include "support/error.h"
#include "support/files.h"

namespace braid::data {

using text::max_character_bytes;
using text::valid_utf8_length;

/// A position in a text file. Both count from 1, and columns are characters.
struct TextPlace {
  int64_t line = 1;
  int64_t column = 1;

  void advance_over(std::string_view text);
};

Error invalid_utf8(const std::filesystem::path& path, TextPlace place, char byte);

enum class Compression { gzip, zstd };

/// Detects the compression from the first bytes.
std::optional<Compression> compression_of(const File& file);

/// Some of a file's content, and how far into the file that reaches. After the last, it has no bytes.
struct Chunk {
  std::string bytes;
  int64_t file_offset = 0;
};

using ChunkReader = std::function<Chunk()>;

/// A damaged file is bad input, and so is any in a build without Arrow.
ChunkReader decompress(const std::filesystem::path& path, Compression compression);

/// A text file from start to end, decompressed and decoded. UTF-8 is passed on unchecked.
class TextStream {
 public:
  explicit TextStream(std::filesystem::path path);

  /// Empty after the last. A compressed file that expands past the limit is bad input.
  std::string read();

  /// How many bytes of the file have been read since the last call.
  int64_t take_progress() { return file_offset_ - std::exchange(reported_offset_, file_offset_); }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  ChunkReader reader_;
  int64_t max_bytes_ = 0;
  int64_t bytes_ = 0;
  int64_t file_offset_ = 0;
  int64_t reported_offset_ = 0;
  std::optional<Encoding> encoding_;
  std::string undecoded_;
};

/// Whether its text can be read in place: it is neither compressed nor UTF-16.
bool is_plain_utf8(const File& file);

}  // namespace braid::data
