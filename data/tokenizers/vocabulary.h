// The mapping between a tokenizer's tokens and ids.
#pragma once

#include <array>
#include <unordered_map>

#include "data/tokenizers/input_checks.h"

namespace braid::data::text {

/// "<0x0A>": how a model that falls back on bytes spells one.
std::string byte_token(char byte);

/// A model's tokens and their ids.
class Vocabulary {
 public:
  /// From an object of ids, or a list whose entries each start with a token.
  explicit Vocabulary(const JsonValue& vocab);
  Vocabulary(const Vocabulary&) = delete;
  Vocabulary& operator=(const Vocabulary&) = delete;

  /// One more than the largest id.
  Token size() const { return static_cast<Token>(texts_.size()); }
  /// Empty for an id that no token has.
  std::string_view text_of(Token id) const { return texts_[id]; }
  /// The bytes in the longest token.
  size_t longest() const { return longest_; }

  std::optional<Token> find(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Appends the `byte_token` of each byte, and returns true, if the vocabulary has them all.
  bool spell_in_bytes(std::string_view text, std::vector<Token>& ids) const;

 private:
  std::vector<std::string> texts_;
  std::unordered_map<std::string_view, Token> ids_;
  std::array<Token, 256> bytes_{};  ///< Negative where there is none.
  size_t longest_ = 0;
};

}  // namespace braid::data::text
