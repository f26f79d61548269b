// Prints generated text as it grows.
#pragma once

#include "data/tokenizers/tokenizer.h"

namespace braid::cli {

/// Each call is given all the tokens so far, as a token's text can depend on those before it. Special tokens
/// are left out.
class TextPrinter {
 public:
  explicit TextPrinter(const data::Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  /// Prints what is new. A character that takes several tokens waits for its last.
  void update(std::span<const data::Token> tokens);
  /// Prints the rest, and ends the line.
  void finish(std::span<const data::Token> tokens);

 private:
  std::string text_of(std::span<const data::Token> tokens) const;
  void print_new_part(const std::string& text);

  const data::Tokenizer& tokenizer_;
  size_t printed_ = 0;
};

}  // namespace braid::cli
