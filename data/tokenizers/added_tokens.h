// Added and special tokens, which are split off before the tokenizer's model runs.
#pragma once

#include <functional>

#include "data/tokenizers/characters/utf8.h"
#include "data/tokenizers/tokenizer.h"
#include "data/tokenizers/trie.h"

namespace braid::data::text {

/// A token that is found in a text before the model sees it.
struct AddedToken {
  std::string content;
  std::optional<Token> id;
  bool is_special = false;
  bool is_normalized = false;   ///< It is looked for after the normalizer has run.
  bool is_single_word = false;  ///< It does not count inside a word.
  bool strips_left = false;     ///< It takes the white space before it along.
  bool strips_right = false;
};

/// A part of a text.
struct Piece {
  std::string_view text;
  bool is_first = false;  ///< It starts the whole text.

  Piece part(Extent extent) const { return {extent.of(text), is_first && extent.begin == 0}; }
};

using PieceSink = std::function<void(Piece)>;

/// Finds added tokens: the leftmost, and of those the longest.
class AddedTokenFinder {
 public:
  AddedTokenFinder() = default;
  /// Each must have an id.
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  /// In their order, appends the tokens in `piece` to `ids` and hands what lies between them to `between`.
  void split(Piece piece, std::vector<Token>& ids, const PieceSink& between) const;

 private:
  std::vector<AddedToken> tokens_;
  Trie trie_;
};

}  // namespace braid::data::text
