#include "data/tokenizers/characters/character_map.h"

#include <cstring>

#include "data/tokenizers/characters/utf8.h"
#include "support/error.h"

namespace braid::data::text {
namespace {

// A unit is either a value, or a label with the offset to its children and a flag for having a value.
constexpr uint32_t value_bit = 0x80000000;

uint32_t label_of(uint32_t unit) { return unit & (value_bit | 0xFF); }
uint32_t offset_of(uint32_t unit) { return (unit >> 10) << ((unit & 0x200) >> 6); }
bool has_value(uint32_t unit) { return (unit & 0x100) != 0; }

void require(bool condition) {
  if (!condition) {
    throw bad_input("its precompiled_charsmap is damaged; get the file again");
  }
}

}  // namespace

CharacterMap::CharacterMap(std::string_view bytes) {
  uint32_t size = 0;
  require(bytes.size() >= sizeof size);
  std::memcpy(&size, bytes.data(), sizeof size);
  bytes.remove_prefix(sizeof size);
  require(size > 0 && size % sizeof(uint32_t) == 0 && size <= bytes.size());
  units_.resize(size / sizeof(uint32_t));
  std::memcpy(units_.data(), bytes.data(), size);
  replacements_ = bytes.substr(size);
  require(repair_utf8(replacements_) == replacements_ && (units_[0] & value_bit) == 0);

  for (uint32_t node = 0; node < units_.size(); ++node) {
    if ((units_[node] & value_bit) != 0) {
      continue;
    }
    const uint32_t children = node ^ offset_of(units_[node]);
    require((children | 0xFF) < units_.size());
    if (!has_value(units_[node])) {
      continue;
    }
    const uint32_t start = units_[children] & ~value_bit;
    require(start < replacements_.size() && !is_continuation(replacements_[start]));
  }
}

std::optional<std::string_view> CharacterMap::look_up(std::string_view key) const {
  uint32_t children = offset_of(units_[0]);
  for (const unsigned char byte : key) {
    const uint32_t unit = units_[children ^ byte];
    if (byte == 0 || label_of(unit) != byte) {
      break;
    }
    children ^= byte ^ offset_of(unit);
    if (has_value(unit)) {
      return replacements_.c_str() + (units_[children] & ~value_bit);
    }
  }
  return std::nullopt;
}

}  // namespace braid::data::text
