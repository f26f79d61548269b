// TOML files and `--set` assignments as `Settings`, and back.
#pragma once

#include "config/toml/settings.h"

namespace braid::config {

Settings read_toml(const std::filesystem::path& file);
Settings parse_toml(const std::string& text, const std::filesystem::path& file);

/// In the syntax of a job file.
std::string toml_text(const Setting::Value& value);
std::string toml_text(const Settings& settings);

/// One value as TOML. Text that is not TOML is a string.
Setting parse_setting(const std::string& text, const std::string& origin);

/// Applies one `--set KEY=VALUE`, and returns the key. A value that is not TOML is a string.
std::string apply_assignment(Settings& settings, const std::string& assignment);

}  // namespace braid::config
