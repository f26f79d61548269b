// What the fuzzers of data files share.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "data/corpus/corpus.h"
#include "support/files.h"

namespace braid {

/// Writes a file in a folder that lasts as long as the process.
inline std::filesystem::path fuzzed_file(const char* name, std::string_view content) {
  static const struct Folder {
    std::string path = std::filesystem::temp_directory_path() / "braid-fuzz-XXXXXX";

    Folder() {
      if (::mkdtemp(path.data()) == nullptr) {
        std::abort();
      }
    }
    ~Folder() { remove_tree(path); }
  } folder;
  const std::filesystem::path path = std::filesystem::path(folder.path) / name;
  std::filesystem::remove(path);
  File(path, File::Mode::create).write(content);
  return path;
}

/// Runs `work`, which may find bad input but must not fail in any other way.
template <class Work>
void allow_bad_input(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) {
      throw;
    }
  }
}

inline void read_all(const data::TokenSource& source, int64_t vocab) {
  std::vector<int64_t> ids(source.size());
  source.read(0, ids);
  if (std::ranges::any_of(ids, [&](int64_t id) { return id < 0 || id >= vocab; })) {
    std::abort();
  }
}

}  // namespace braid
