#include "data/tokenizers/characters/pattern.h"
#include "support/error.h"

namespace braid::data::text {

Pattern compile_pattern(std::string_view /*source*/) {
  throw bad_input(
      "this tokenizer needs regular expressions, and this braid was built without PCRE2; build it with "
      "PCRE2, or train on token files");
}

}  // namespace braid::data::text
