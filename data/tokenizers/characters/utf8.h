// UTF-8, and the little of Unicode that needs no tables. Text must be valid unless a function says otherwise.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace braid::data::text {

inline constexpr std::string_view replacement_character = "\uFFFD";
inline constexpr int64_t max_character_bytes = 4;

/// The bytes from `begin` up to `end` of some text.
struct Extent {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  std::string_view of(std::string_view text) const { return text.substr(begin, end - begin); }
};

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

/// The bytes in the character that starts with `lead`.
inline size_t character_size(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

/// `at`, or the start of the character that it lies in.
inline size_t character_start(std::string_view text, size_t at) {
  while (at > 0 && at < text.size() && is_continuation(text[at])) {
    --at;
  }
  return at;
}

/// The length of their common prefix, in bytes or tokens.
size_t shared_start(const auto& a, const auto& b) {
  return std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin();
}

/// The one character that `bytes` hold.
char32_t decode_character(std::string_view bytes);

/// The character at `at`, which moves past it.
inline char32_t next_character(std::string_view text, size_t& at) {
  const size_t size = character_size(text[at]);
  at += size;
  return size == 1 ? static_cast<char32_t>(text[at - 1]) : decode_character(text.substr(at - size, size));
}

/// The character before `at`, which moves to its start.
inline char32_t previous_character(std::string_view text, size_t& at) {
  --at;
  while (is_continuation(text[at])) {
    --at;
  }
  size_t start = at;
  return next_character(text, start);
}

void append_character(std::string& text, char32_t character);
size_t count_characters(std::string_view text);

/// These four take any bytes.
bool is_ascii(std::string_view bytes);
/// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8_length(std::string_view bytes);
/// Throws bad input that starts with `subject` and gives the first wrong byte.
void require_utf8(std::string_view bytes, std::string_view subject);
/// With U+FFFD for each broken character.
std::string repair_utf8(std::string_view bytes);

/// Unicode's White_Space.
inline bool is_space(char32_t c) {
  if (c < 0x80) {
    return c == ' ' || (c >= '\t' && c <= '\r');
  }
  return c == 0x85 || c == 0xA0 || c == 0x1680 || (c >= 0x2000 && c <= 0x200A) || c == 0x2028 ||
         c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

template <class Predicate>
std::string_view trim_start(std::string_view text, Predicate is_trimmed) {
  for (size_t at = 0; !text.empty() && is_trimmed(next_character(text, at)); at = 0) {
    text.remove_prefix(at);
  }
  return text;
}

template <class Predicate>
std::string_view trim_end(std::string_view text, Predicate is_trimmed) {
  for (size_t at = text.size(); at > 0 && is_trimmed(previous_character(text, at));) {
    text = text.substr(0, at);
  }
  return text;
}

/// As `text.find`, but in linear time whatever the two hold.
size_t find_text(std::string_view text, std::string_view wanted, size_t from = 0);

/// In double quotes, with JSON's escapes.
std::string in_quotes(std::string_view text);
/// The same for an error message: it accepts any bytes, and truncates long text.
std::string excerpt(std::string_view bytes);

}  // namespace braid::data::text
