// Expands the paths and glob patterns of data files.
#pragma once

#include "data/corpus/config.h"

namespace braid::data {

/// The files that `paths` stand for, in order: at least one for each. `*`, `?` and `[...]` match as in a
/// shell, in any part of a path that does not exist as it is typed. For Megatron's pairs of files it gives
/// their prefixes. A folder, or a pattern that matches nothing, is bad input.
Paths find_files(const Paths& paths, DataFormat format);

/// The folder in which a pattern's wildcards start. Empty if `path` is no pattern.
std::optional<std::filesystem::path> pattern_folder(const std::filesystem::path& path);

/// The file that holds the content of one that `find_files` gives.
std::filesystem::path content_file(const std::filesystem::path& found, DataFormat format);

/// "a.txt", or "a.txt and 2 other files"
std::string name_of(const Paths& files);

}  // namespace braid::data
