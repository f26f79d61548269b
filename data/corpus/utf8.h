#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "data/tokenizers/characters/utf8.h"
#include "support/error.h"

namespace braid {

using text::most_character_bytes;
using text::valid_utf8_length;

/// A place in a text file. Both count from 1, and columns are characters.
struct TextPlace {
  int64_t line = 1;
  int64_t column = 1;

  void advance_over(std::string_view text);
};

Error invalid_utf8(const std::filesystem::path& path, TextPlace place, char byte);

}  // namespace braid
