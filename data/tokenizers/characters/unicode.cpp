#include "data/tokenizers/characters/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "data/tokenizers/characters/utf8.h"

namespace braid::data::text {
namespace {

using Code = utf8proc_int32_t;

int combining_class(Code code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc's own ordering takes quadratic time over a run of marks.
void order_marks(std::vector<Code>& codes) {
  const auto is_mark = [](Code code) { return code >= 0x300 && combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin > 1) {
      std::ranges::stable_sort(begin, end, {}, combining_class);
    }
  }
}

bool is_enclosed_letter(char32_t c) {
  return (c >= 0x24B6 && c <= 0x24E9) || (c >= 0x1F130 && c <= 0x1F149) || (c >= 0x1F150 && c <= 0x1F169) ||
         (c >= 0x1F170 && c <= 0x1F189);
}

}  // namespace

void require_unicode_tables() {}

Category category_of(char32_t character) {
  const utf8proc_category_t found = utf8proc_category(static_cast<Code>(character));
  if (found >= UTF8PROC_CATEGORY_LU && found <= UTF8PROC_CATEGORY_LO) {
    return Category::letter;
  }
  if (found == UTF8PROC_CATEGORY_MN) {
    return Category::accent;
  }
  if (found == UTF8PROC_CATEGORY_MC || found == UTF8PROC_CATEGORY_ME) {
    return Category::other_mark;
  }
  if (found == UTF8PROC_CATEGORY_ND) {
    return Category::digit;
  }
  if (found == UTF8PROC_CATEGORY_NL) {
    return Category::letter_number;
  }
  if (found == UTF8PROC_CATEGORY_NO) {
    return Category::other_number;
  }
  if (found == UTF8PROC_CATEGORY_PC) {
    return Category::connector;
  }
  if (found >= UTF8PROC_CATEGORY_PD && found <= UTF8PROC_CATEGORY_PO) {
    return Category::punctuation;
  }
  return found >= UTF8PROC_CATEGORY_CC && found <= UTF8PROC_CATEGORY_CO ? Category::control : Category::other;
}

bool is_word_character(char32_t character) {
  using enum Category;
  const Category found = category_of(character);
  const bool is_joiner = character == 0x200C || character == 0x200D;
  return found == letter || found == accent || found == other_mark || found == digit ||
         found == letter_number || found == connector || is_joiner || is_enclosed_letter(character);
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  if (is_ascii(text)) {
    return std::string(text);
  }
  const bool is_loose = form == NormalForm::nfkc || form == NormalForm::nfkd;
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (is_loose ? UTF8PROC_COMPAT : 0));
  std::vector<Code> codes;
  std::array<Code, 32> parts{};  // The longest decomposition has 18.
  for (size_t at = 0; at < text.size();) {
    const auto code = static_cast<Code>(next_character(text, at));
    const auto count = utf8proc_decompose_char(code, parts.data(), parts.size(), options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  order_marks(codes);
  if (form == NormalForm::nfc || form == NormalForm::nfkc) {
    const auto compose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), compose));
  }
  std::string result;
  for (const Code code : codes) {
    append_character(result, code);
  }
  return result;
}

std::string to_lower_case(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    if (character < 0x80) {
      result += static_cast<char>(character >= 'A' && character <= 'Z' ? character - 'A' + 'a' : character);
    } else if (character == U'İ') {
      result += "i\u0307";  // The only letter that becomes two.
    } else {
      append_character(result, utf8proc_tolower(static_cast<Code>(character)));
    }
  }
  return result;
}

std::string to_upper_case(std::string_view text) {
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = next_character(text, at);
    if (character == U'ß') {
      result += "SS";
    } else {
      append_character(result, utf8proc_toupper(static_cast<Code>(character)));
    }
  }
  return result;
}

std::vector<std::string_view> graphemes_of(std::string_view text) {
  std::vector<std::string_view> graphemes;
  if (text.empty()) {
    return graphemes;
  }
  size_t begin = 0;
  size_t at = 0;
  Code state = 0;
  for (auto previous = static_cast<Code>(next_character(text, at)); at < text.size();) {
    const size_t boundary = at;
    const auto code = static_cast<Code>(next_character(text, at));
    if (utf8proc_grapheme_break_stateful(previous, code, &state)) {
      graphemes.push_back(text.substr(begin, boundary - begin));
      begin = boundary;
    }
    previous = code;
  }
  graphemes.push_back(text.substr(begin));
  return graphemes;
}

}  // namespace braid::data::text
