// Reads files of JSON Lines in blocks, without yet looking into the lines.
#pragma once

#include "corpus/config.h"
#include "support/files.h"

namespace braid {

/// It refers to a block's memory.
struct Line {
  const std::filesystem::path& path;
  int64_t number;
  std::string_view text;

  /// "chats.jsonl:7"
  std::string place() const { return fmt::format("{}:{}", path.string(), number); }
};

/// Whole lines of one file.
struct LineBlock {
  std::filesystem::path path;
  int64_t first_line = 1;
  std::string text;

  /// Those that are not blank, without their ends and without a byte order mark.
  std::vector<Line> lines() const;
};

class BlockReader {
 public:
  explicit BlockReader(Paths files) : files_(std::move(files)) {}

  /// Empty after the last. A file that is one JSON array, or has a line of over 32 MiB, is bad input.
  std::optional<LineBlock> next();

 private:
  Paths files_;
  size_t index_ = 0;
  int64_t offset_ = 0;
  int64_t line_ = 1;
};

}  // namespace braid
