// Matches and replaces the patterns of a tokenizer.json.
#pragma once

#include "data/tokenizers/characters/pattern.h"
#include "data/tokenizers/input_checks.h"

namespace braid::data::text {

Pattern literal_pattern(std::string wanted);

/// From {"String": ...} or {"Regex": ...}.
Pattern pattern_from(const JsonValue& entry);

/// Calls `visit(extent)` for the matches in order. An empty one that touches the one before does not count.
template <class Visit>
void each_match(const Pattern& pattern, std::string_view text, Visit visit) {
  size_t last_end = std::string_view::npos;
  for (size_t from = 0; from <= text.size() && !text.empty();) {
    const std::optional<Extent> match = pattern(text, from);
    if (!match) {
      return;
    }
    const bool is_empty = match->begin == match->end;
    if (!is_empty || match->end != last_end) {
      visit(*match);
    }
    from = last_end = match->end;
    if (is_empty) {
      from += from < text.size() ? character_size(text[from]) : 1;
    }
  }
}

std::string replace_matches(std::string_view text, const Pattern& pattern, std::string_view replacement);

/// Throws bad input if a text has grown as no real tokenizer makes it, before it fills the memory.
void limit_growth(size_t before, size_t after);

}  // namespace braid::data::text
