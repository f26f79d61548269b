// Local copies of files in a bucket, for readers that map a file or read it many times. They are in the
// user's cache, and are downloaded again only when the object changes. Processes that want the same file wait
// for one of them.
#pragma once

#include <filesystem>

namespace braid::data {

/// The copy of one object. A local path is returned as it is.
std::filesystem::path local_file(const std::filesystem::path& path);

/// Downloads the data that a name or a pattern stands for, and returns one that stands for the copies. A
/// folder is bad input, unless `Dataset.save_to_disk` wrote it, or it `takes_folders`. A local path is
/// returned as it is.
std::filesystem::path local_data(const std::filesystem::path& path, bool takes_folders = false);

/// The URL of a copy, and any other path as it is.
std::filesystem::path original_path(const std::filesystem::path& path);

}  // namespace braid::data
