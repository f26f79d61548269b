#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace braid {

/// The number of insertions, deletions and changes that turn one word into the other.
int64_t edit_distance(std::string_view a, std::string_view b);

/// The integer that is the whole of `text`, if it is one.
std::optional<int64_t> parse_integer(std::string_view text);

/// "1 rank", "3 ranks"
std::string counted(int64_t count, std::string_view noun);

}  // namespace braid
