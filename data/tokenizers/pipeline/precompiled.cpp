#include "data/tokenizers/characters/character_map.h"
#include "data/tokenizers/characters/unicode.h"
#include "data/tokenizers/pipeline/matcher.h"
#include "data/tokenizers/pipeline/stages.h"

namespace braid::data::text {
namespace {

std::string from_base64(const JsonValue& entry) {
  constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : trim_end(entry.string(), [](char32_t c) { return c == '='; })) {
    const size_t value = digits.find(digit);
    if (value == std::string_view::npos) {
      throw entry.error("it must be Base64");
    }
    bits = bits << 6 | value;
    count += 6;
    if (count < 8) {
      continue;
    }
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

// The library replaces a short grapheme as a whole, by the shortest rule that it starts with. SentencePiece
// itself takes the longest rule and keeps the rest.
void append_mapped(const CharacterMap& map, std::string_view grapheme, std::string& result) {
  if (const auto whole = grapheme.size() < 6 ? map.look_up(grapheme) : std::nullopt) {
    result += *whole;
    return;
  }
  for (size_t at = 0; at < grapheme.size(); at += character_size(grapheme[at])) {
    const std::string_view character = grapheme.substr(at, character_size(grapheme[at]));
    result += map.look_up(character).value_or(character);
  }
}

}  // namespace

Normalizer precompiled_normalizer(const JsonValue& table) {
  return [map = CharacterMap(from_base64(table))](std::string_view text) {
    std::string result;
    result.reserve(text.size());
    for (const std::string_view grapheme : graphemes_of(text)) {
      append_mapped(map, grapheme, result);
      limit_growth(text.size(), result.size());
    }
    return result;
  };
}

}  // namespace braid::data::text
