#include "data/corpus/paths.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "data/corpus/downloads.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

bool has_wildcards(const fs::path& path) { return path.native().find_first_of("*?[") != std::string::npos; }

// Part by part, so that a pattern may lie in a folder whose own name has brackets.
Paths matches_of(const fs::path& pattern) {
  Paths found = {fs::path()};
  for (const fs::path& part : pattern) {
    Paths deeper;
    for (const fs::path& parent : found) {
      const fs::path folder = parent.empty() ? "." : parent;
      if (!is_absent(parent / part)) {
        deeper.push_back(parent / part);
      } else if (part == "**") {
        throw bad_input("{} has **, but patterns do not search folders to any depth; write * for each level",
                        pattern.string());
      } else if (has_wildcards(part) && is_folder(folder)) {
        for (const std::string& name : names_in(folder)) {
          if (::fnmatch(part.c_str(), name.c_str(), FNM_PERIOD) == 0) {
            deeper.push_back(parent / name);
          }
        }
      }
    }
    found = std::move(deeper);
  }
  return found;
}

std::string usual_pattern(DataFormat format) {
  if (format == DataFormat::text) {
    return "*.txt";
  }
  if (has_records(format)) {
    return fmt::format("*.{}", format_name(format));
  }
  return "*.bin";
}

Error folder_error(const fs::path& folder, DataFormat format) {
  if (!is_absent(folder / "dataset_dict.json")) {
    return bad_input(R"({} holds several splits; name one, such as "{}")", folder.string(),
                     (folder / "train").string());
  }
  if (format == DataFormat::cifar10 || format == DataFormat::cifar100) {
    const bool is_ten = format == DataFormat::cifar10;
    return bad_input(
        R"({} is a folder, but data is read from files; in the "binary version", the training images are "{}" )"
        R"(and the test images are "{}")",
        folder.string(), (folder / (is_ten ? "data_batch_*.bin" : "train.bin")).string(),
        (folder / (is_ten ? "test_batch.bin" : "test.bin")).string());
  }
  return bad_input(R"({} is a folder, but data is read from files; name one, or a pattern such as "{}")",
                   folder.string(), (folder / usual_pattern(format)).string());
}

Paths files_at(const fs::path& path, DataFormat format) {
  // As `Dataset.save_to_disk` writes it.
  if (has_records(format) && !is_absent(path / "state.json")) {
    return files_at(path / "data-*.arrow", format);
  }
  // The reader of a plain name says why it cannot be read.
  Paths files = has_wildcards(path) ? matches_of(path) : Paths{path};
  if (files.empty()) {
    throw bad_input("no file matches {}; check the folder and the pattern", path.string());
  }
  const auto folder = std::ranges::find_if(files, is_folder);
  if (folder != files.end()) {
    throw folder_error(*folder, format);
  }
  return files;
}

bool is_half_of_pair(const fs::path& path) {
  return path.extension() == ".bin" || path.extension() == ".idx";
}

Paths prefixes_at(const fs::path& path) {
  Paths files = matches_of(path.string() + ".idx");
  if (files.empty()) {
    files = files_at(path, DataFormat::megatron);
  } else if (has_wildcards(path)) {
    // A shard that has lost its index must be reported, not left out.
    for (const fs::path& file : matches_of(path.string() + ".bin")) {
      files.push_back(file);
    }
  }
  std::set<fs::path> prefixes;
  for (fs::path& file : files) {
    prefixes.insert(is_half_of_pair(file) ? file.replace_extension() : file);
  }
  return {prefixes.begin(), prefixes.end()};
}

}  // namespace

Paths find_files(const Paths& paths, DataFormat format) {
  if (paths.empty()) {
    throw bad_input("the list of data files is empty; name a file or a pattern");
  }
  Paths files;
  for (const fs::path& path : paths) {
    if (path.empty()) {
      throw bad_input("the name of a data file is empty; name a file or a pattern");
    }
    const Paths found = format == DataFormat::megatron ? prefixes_at(path) : files_at(path, format);
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

std::optional<fs::path> pattern_folder(const fs::path& path) {
  fs::path folder;
  for (const fs::path& part : path) {
    if (has_wildcards(part) && is_absent(folder / part)) {
      return folder;
    }
    folder /= part;
  }
  return std::nullopt;
}

fs::path content_file(const fs::path& found, DataFormat format) {
  return format == DataFormat::megatron ? fs::path(found.string() + ".bin") : found;
}

std::string name_of(const Paths& files) {
  if (files.size() == 1) {
    return original_path(files.front());
  }
  return fmt::format("{} and {}", original_path(files.front()).string(),
                     counted(std::ssize(files) - 1, "other file"));
}

}  // namespace braid::data
