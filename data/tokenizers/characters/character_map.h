// SentencePiece's precompiled normalization table.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid::data::text {

/// SentencePiece's rules of normalization, which it calls a precompiled charsmap.
class CharacterMap {
 public:
  /// `bytes` hold the size of a trie, the trie as a Darts double array, and then the replacements, each ended
  /// by NUL. A map that points outside itself is bad input.
  explicit CharacterMap(std::string_view bytes);

  /// The replacement of the shortest rule that `key` starts with. It is valid UTF-8.
  std::optional<std::string_view> look_up(std::string_view key) const;

 private:
  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace braid::data::text
