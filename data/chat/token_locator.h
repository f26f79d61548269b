// Maps byte offsets in a text to token indices, without an offset mapping from the tokenizer.
#pragma once

#include "data/tokenizers/characters/utf8.h"
#include "data/tokenizers/tokenizer.h"

namespace braid::data::text {

/// Finds the tokens that cover a span of a text. Looking up spans in order takes linear time in all.
class TokenLocator {
 public:
  /// `tokens` are those of the text. All three must outlive it.
  TokenLocator(const Tokenizer& tokenizer, std::string_view text, std::span<const Token> tokens)
      : tokenizer_(tokenizer), text_(text), tokens_(tokens) {}

  /// The indices of the tokens that overlap the span.
  Extent covering(Extent bytes);

 private:
  // A place in the text, among the tokens of the margins on both sides of it.
  struct Place {
    size_t offset = 0;
    Extent margins;
    size_t tokens_before = 0;
    size_t other_tokens = 0;
    size_t tokens_across = 0;  // The first of those others, if they begin before the place.
    size_t index = 0;          // Of the first of those others among the whole text's tokens.
  };

  std::vector<Token> encode(size_t begin, size_t end) const {
    return tokenizer_.encode(Extent{begin, end}.of(text_));
  }
  Place within_margins(size_t offset) const;
  Place find(size_t offset);

  const Tokenizer& tokenizer_;
  std::string_view text_;
  std::span<const Token> tokens_;
  Place last_;
};

}  // namespace braid::data::text
