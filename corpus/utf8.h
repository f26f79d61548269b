#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "support/error.h"

namespace braid {

inline constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
inline constexpr int64_t most_character_bytes = 4;

inline bool starts_character(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) != 0x80; }

/// The length of the longest start of `text` that is whole characters of valid UTF-8.
size_t valid_utf8_length(std::string_view text);

int64_t count_characters(std::string_view text);

/// A place in a text file. Both count from 1, and columns are characters.
struct TextPlace {
  int64_t line = 1;
  int64_t column = 1;

  void advance_over(std::string_view text);
};

Error invalid_utf8(const std::filesystem::path& path, TextPlace place, char byte);

}  // namespace braid
