// What needs Unicode's tables. In a build without utf8proc each of these throws bad input.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace braid::data::text {

/// Unicode's general categories, grouped as the tokenizers tell them apart.
enum class Category {
  letter,         ///< L
  accent,         ///< Mn
  other_mark,     ///< Mc, Me
  digit,          ///< Nd
  letter_number,  ///< Nl
  other_number,   ///< No
  connector,      ///< Pc
  punctuation,    ///< The rest of P
  control,        ///< Cc, Cf, Co
  other
};

enum class NormalForm { nfc, nfd, nfkc, nfkd };

/// Does nothing else. It lets a tokenizer be refused when it is opened, and not at its first text.
void require_unicode_tables();

Category category_of(char32_t character);
/// What `\w` matches.
bool is_word_character(char32_t character);

std::string to_normal_form(std::string_view text, NormalForm form);
/// Character by character, so a final sigma is like any other.
std::string to_lower_case(std::string_view text);
std::string to_upper_case(std::string_view text);
/// The extended grapheme clusters.
std::vector<std::string_view> graphemes_of(std::string_view text);

}  // namespace braid::data::text
