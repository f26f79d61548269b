#include "data/corpus/utf8.h"

#include <algorithm>

namespace braid {

void TextPlace::advance_over(std::string_view text) {
  if (const size_t last = text.rfind('\n'); last != std::string_view::npos) {
    line += std::ranges::count(text, '\n');
    column = 1;
    text.remove_prefix(last + 1);
  }
  column += static_cast<int64_t>(text::count_characters(text));
}

Error invalid_utf8(const std::filesystem::path& path, TextPlace place, char byte) {
  return bad_input(
      "{}:{}:{}: the byte 0x{:02X} is not valid UTF-8 there; convert the file from the encoding that it has, "
      "as in `iconv -f latin1 -t utf-8`, or copy it again if it is cut short",
      path.string(), place.line, place.column, static_cast<uint8_t>(byte));
}

}  // namespace braid
