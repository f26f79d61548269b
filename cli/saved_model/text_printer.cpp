#include "cli/saved_model/text_printer.h"

#include <utility>

#include "data/tokenizers/characters/utf8.h"
#include "support/terminal.h"

namespace braid::cli {

void TextPrinter::update(std::span<const data::Token> tokens) {
  if (const std::string text = text_of(tokens); !text.ends_with("\uFFFD")) {
    print_new_part(text);
  }
}

void TextPrinter::finish(std::span<const data::Token> tokens) {
  print_new_part(text_of(tokens));
  print("\n");
}

std::string TextPrinter::text_of(std::span<const data::Token> tokens) const {
  return data::text::repair_utf8(tokenizer_.decode(tokens, false));
}

void TextPrinter::print_new_part(const std::string& text) {
  if (text.size() > printed_) {
    print_generated(text.substr(std::exchange(printed_, text.size())));
  }
}

}  // namespace braid::cli
