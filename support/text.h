// String utilities: parsing, splitting, quoting and "did you mean" suggestions.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace braid {

/// The Levenshtein distance: the number of insertions, deletions and substitutions that turn one word into
/// the other.
int64_t edit_distance(std::string_view a, std::string_view b);

/// The integer that is the whole of `text`, if it is one.
std::optional<int64_t> parse_integer(std::string_view text);

/// Without the spaces and tabs at its ends.
std::string trimmed(std::string_view text);

/// The pieces between any of the `separators`, without the spaces around them. There is always at least one.
std::vector<std::string> split_at(std::string_view text, std::string_view separators);

std::string lower_case(std::string text);

/// Only the letters, digits and dots of a name, in lower case, so that "RTX 4090" and "rtx-4090" are alike.
std::string plain_name(std::string_view name);

/// The one of `known` that is nearest to `name`. There must be at least one.
std::string nearest_name(std::string_view name, const std::vector<std::string>& known);

/// As one word of a shell's command line.
std::string quoted_for_shell(const std::string& word);

/// "1 rank", "3 ranks"
std::string counted(int64_t count, std::string_view noun);

}  // namespace braid
