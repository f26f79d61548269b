// The parser of DeepSpeed's config files.
#pragma once

#include "config/toml/settings.h"

namespace braid::config::deepspeed {

/// Reads Hjson, the dialect of DeepSpeed's configs: JSON with comments, trailing or no commas, and bare keys
/// and words. A null is `Setting::Other`. A duplicate key is bad input. `source` is the file's name.
Settings parse_hjson(const std::string& text, const std::string& source);

/// The number that is the whole of `text`, if it is one.
std::optional<double> number_in(std::string_view text);

}  // namespace braid::config::deepspeed
