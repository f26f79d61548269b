// Reads and writes the keys of users' own data formats.
#pragma once

#include "config/toml/settings.h"
#include "support/options.h"

namespace braid::config {

/// The declared keys, with what the table gives in place of their defaults.
Options read_options(const Section& section, Options declared);

/// Each value as TOML, under `prefix` and its key.
std::map<std::string, std::string> option_settings(const Options& options, const std::string& prefix);

}  // namespace braid::config
