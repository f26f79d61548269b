#include "data/tokenizers/characters/unicode.h"
#include "support/error.h"

namespace braid::data::text {
namespace {

Error absent() {
  return bad_input(
      "this tokenizer or template needs Unicode's tables, and this braid was built without utf8proc; build "
      "it with "
      "utf8proc, or train on token files");
}

}  // namespace

void require_unicode_tables() { throw absent(); }
Category category_of(char32_t /*character*/) { throw absent(); }
bool is_word_character(char32_t /*character*/) { throw absent(); }
std::string to_normal_form(std::string_view /*text*/, NormalForm /*form*/) { throw absent(); }
std::string to_lower_case(std::string_view /*text*/) { throw absent(); }
std::string to_upper_case(std::string_view /*text*/) { throw absent(); }
std::vector<std::string_view> graphemes_of(std::string_view /*text*/) { throw absent(); }

}  // namespace braid::data::text
