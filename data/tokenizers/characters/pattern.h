// Regular expressions for pre-tokenizers and normalizers.
#pragma once

#include <functional>
#include <optional>

#include "data/tokenizers/characters/utf8.h"

namespace braid::data::text {

/// Finds the first match in valid UTF-8 that starts at `from` or later. Any number of threads may call one.
using Pattern = std::function<std::optional<Extent>(std::string_view text, size_t from)>;

/// A regular expression in Oniguruma's syntax, which is that of `tokenizer.json`. One that is wrong or means
/// something else to PCRE2 is bad input, and so is any in a build without PCRE2.
Pattern compile_pattern(std::string_view source);

}  // namespace braid::data::text
