// The table holds the size of a trie in bytes, the trie as a Darts double array, and then the replacements,
// each ended by NUL.
#include <cstring>

#include "text/characters/unicode.h"
#include "text/pipeline/matcher.h"
#include "text/pipeline/stages.h"

namespace braid::text {
namespace {

std::string from_base64(const Json& entry) {
  constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char digit : trim_end(entry.text(), [](char32_t c) { return c == '='; })) {
    const size_t value = digits.find(digit);
    if (value == std::string_view::npos) throw entry.wrong("it must be Base64");
    bits = bits << 6 | value;
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

class Precompiled {
 public:
  explicit Precompiled(const Json& table) {
    const std::string bytes = from_base64(table);
    uint32_t size = 0;
    if (bytes.size() >= sizeof size) std::memcpy(&size, bytes.data(), sizeof size);
    if (size == 0 || size % sizeof size != 0 || size > bytes.size() - sizeof size) {
      throw table.wrong("it must hold a whole table");
    }
    units_.resize(size / sizeof size);
    std::memcpy(units_.data(), bytes.data() + sizeof size, size);
    replacements_ = bytes.substr(sizeof size + size);
    require_utf8(replacements_, "the precompiled_charsmap");
  }

  // The library replaces a short grapheme as a whole, by the shortest rule that it starts with. SentencePiece
  // itself takes the longest rule and keeps the rest.
  std::string operator()(std::string_view text) const {
    std::string result;
    result.reserve(text.size());
    for (const std::string_view grapheme : graphemes_of(text)) {
      if (const auto whole = grapheme.size() < 6 ? look_up(grapheme) : std::nullopt) {
        result += *whole;
      } else {
        for (size_t at = 0; at < grapheme.size(); at += character_size(grapheme[at])) {
          const std::string_view character = grapheme.substr(at, character_size(grapheme[at]));
          result += look_up(character).value_or(character);
        }
      }
      limit_growth(text.size(), result.size());
    }
    return result;
  }

 private:
  static uint32_t offset_of(uint32_t unit) { return (unit >> 10) << ((unit & 0x200) >> 6); }

  static Error damaged() {
    return bad_input("the precompiled_charsmap points outside itself; get the file again");
  }

  uint32_t unit_at(uint32_t index) const {
    if (index >= units_.size()) throw damaged();
    return units_[index];
  }

  std::optional<std::string_view> look_up(std::string_view key) const {
    uint32_t node = offset_of(units_[0]);
    for (const unsigned char byte : key) {
      node ^= byte;
      const uint32_t unit = unit_at(node);
      if (byte == 0 || (unit & 0x800000FF) != byte) break;
      node ^= offset_of(unit);
      if ((unit & 0x100) == 0) continue;
      const uint32_t start = unit_at(node) & 0x7FFFFFFF;
      if (start >= replacements_.size() || is_continuation(replacements_[start])) throw damaged();
      return replacements_.c_str() + start;
    }
    return std::nullopt;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace

Normalizer precompiled_normalizer(const Json& table) { return Precompiled(table); }

}  // namespace braid::text
