#pragma once

#include "runtime/config/settings.h"

namespace braid {

Settings read_toml(const std::filesystem::path& file);
Settings parse_toml(const std::string& text, const std::filesystem::path& file);

/// Applies one `--set KEY=VALUE`, and returns the key. A value that is not TOML is a string.
std::string apply_assignment(Settings& settings, const std::string& assignment);

}  // namespace braid
