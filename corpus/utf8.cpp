#include "corpus/utf8.h"

#include <algorithm>
#include <array>

namespace braid {
namespace {

// Of a character beyond ASCII at the start of `text`, or 0 if that is not one.
size_t character_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC0 || lead > 0xF4 || text.size() < length) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (starts_character(byte)) return 0;
    code = code << 6 | (static_cast<uint8_t>(byte) & 0x3FU);
  }
  constexpr std::array<uint32_t, 5> least_code = {0, 0, 0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= least_code[length] && code <= 0x10FFFF && !is_surrogate ? length : 0;
}

}  // namespace

size_t valid_utf8_length(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const size_t length = static_cast<uint8_t>(text[at]) < 0x80 ? 1 : character_length(text.substr(at));
    if (length == 0) break;
    at += length;
  }
  return at;
}

int64_t count_characters(std::string_view text) { return std::ranges::count_if(text, starts_character); }

void TextPlace::advance_over(std::string_view text) {
  if (const size_t last = text.rfind('\n'); last != std::string_view::npos) {
    line += std::ranges::count(text, '\n');
    column = 1;
    text.remove_prefix(last + 1);
  }
  column += count_characters(text);
}

Error invalid_utf8(const std::filesystem::path& path, TextPlace place, char byte) {
  return bad_input(
      "{}:{}:{}: the byte 0x{:02X} is not valid UTF-8 there; convert the file from the encoding that it has, "
      "as "
      "in `iconv -f latin1 -t utf-8`, or copy it again if it is cut short",
      path.string(), place.line, place.column, static_cast<uint8_t>(byte));
}

}  // namespace braid
