#include "data/tokenizers/characters/utf8.h"

#include <simdutf.h>

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "support/error.h"

namespace braid::data::text {

char32_t decode_character(std::string_view bytes) {
  std::array<char32_t, max_character_bytes> characters{};
  return simdutf::convert_valid_utf8_to_utf32(bytes.data(), bytes.size(), characters.data()) > 0
             ? characters[0]
             : 0;
}

void append_character(std::string& text, char32_t character) {
  if (character < 0x80) {
    return text.push_back(static_cast<char>(character));
  }
  std::array<char, max_character_bytes> bytes{};
  text.append(bytes.data(), simdutf::convert_valid_utf32_to_utf8(&character, 1, bytes.data()));
}

size_t count_characters(std::string_view text) { return simdutf::count_utf8(text.data(), text.size()); }

bool is_ascii(std::string_view bytes) { return simdutf::validate_ascii(bytes.data(), bytes.size()); }

size_t valid_utf8_length(std::string_view bytes) {
  return simdutf::validate_utf8_with_errors(bytes.data(), bytes.size()).count;
}

void require_utf8(std::string_view bytes, std::string_view subject) {
  if (const size_t at = valid_utf8_length(bytes); at < bytes.size()) {
    throw bad_input("{} has 0x{:02X} at byte {}, which is not valid UTF-8; convert it to UTF-8", subject,
                    static_cast<unsigned char>(bytes[at]), at);
  }
}

std::string repair_utf8(std::string_view bytes) {
  using nlohmann::json;
  if (valid_utf8_length(bytes) == bytes.size()) {
    return std::string(bytes);
  }
  return json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace));
}

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
  if (from > text.size() || wanted.size() > text.size() - from) {
    return std::string_view::npos;
  }
  if (wanted.size() <= 8) {
    return text.find(wanted, from);
  }
  const void* found = ::memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

std::string in_quotes(std::string_view text) {
  constexpr std::string_view escaped = "\"\\\b\f\n\r\t";
  constexpr std::string_view letters = "\"\\bfnrt";
  std::string result = "\"";
  for (const char byte : text) {
    if (const size_t index = escaped.find(byte); index != std::string_view::npos) {
      result += {'\\', letters[index]};
    } else if (static_cast<unsigned char>(byte) < 0x20) {
      result += fmt::format("\\u{:04x}", static_cast<int>(byte));
    } else {
      result += byte;
    }
  }
  return result + '"';
}

std::string excerpt(std::string_view bytes) {
  constexpr size_t most = 80;
  return in_quotes(repair_utf8(bytes.substr(0, most))) + (bytes.size() > most ? "..." : "");
}

}  // namespace braid::data::text
