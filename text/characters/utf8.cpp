#include "text/characters/utf8.h"

#include <algorithm>
#include <cstring>

#include "support/error.h"

namespace braid::text {
namespace {

struct Sequence {
  size_t size;
  bool is_valid;
};

// The character that `bytes` starts with, or the longest start of one.
Sequence first_sequence(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0xC2 || lead > 0xF4) return {1, lead < 0x80};
  // These bounds on the second byte rule out long forms, surrogates and what lies beyond U+10FFFF.
  const int least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const int most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  const int second = bytes.size() > 1 ? static_cast<unsigned char>(bytes[1]) : 0;
  if (second < least || second > most) return {1, false};
  const size_t wanted = character_size(bytes[0]);
  size_t size = 2;
  while (size < wanted && size < bytes.size() && is_continuation(bytes[size])) ++size;
  return {size, size == wanted};
}

}  // namespace

void append_character(std::string& text, char32_t character) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  const int more = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>(0xFF80U >> more | character >> (6 * more));
  for (int i = more - 1; i >= 0; --i) text += static_cast<char>(0x80 | (character >> (6 * i) & 0x3F));
}

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, is_continuation);
}

bool is_ascii(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](unsigned char byte) { return byte < 0x80; });
}

size_t valid_utf8_length(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    const Sequence sequence = first_sequence(bytes.substr(at));
    if (!sequence.is_valid) break;
    at += sequence.size;
  }
  return at;
}

void require_utf8(std::string_view bytes, std::string_view subject) {
  if (const size_t at = valid_utf8_length(bytes); at < bytes.size()) {
    throw bad_input("{} has 0x{:02X} at byte {}, which is not valid UTF-8; convert it to UTF-8", subject,
                    static_cast<unsigned char>(bytes[at]), at);
  }
}

std::string repair_utf8(std::string_view bytes) {
  std::string text;
  while (!bytes.empty()) {
    const Sequence sequence = first_sequence(bytes);
    text += sequence.is_valid ? bytes.substr(0, sequence.size) : replacement_character;
    bytes.remove_prefix(sequence.size);
  }
  return text;
}

size_t find_text(std::string_view text, std::string_view wanted, size_t from) {
  if (from > text.size() || wanted.size() > text.size() - from) return std::string_view::npos;
  if (wanted.size() <= 8) return text.find(wanted, from);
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

}  // namespace braid::text
