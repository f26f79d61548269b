#pragma once

#include <string>
#include <string_view>

namespace braid {

inline constexpr int most_toml_depth = 32;  ///< Of brackets, and of a key's dotted parts.
inline constexpr int most_toml_items = 200'000;
inline constexpr size_t most_toml_key_bytes = 256;

/// Throws bad input if the text is beyond the first two limits. It must come before toml++, which recurses
/// once for each part of a key. `source` is for messages.
void check_toml_limits(std::string_view text, const std::string& source);

}  // namespace braid
