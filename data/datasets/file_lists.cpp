#include "data/datasets/file_lists.h"

#include <set>

#include "data/chat/chat.h"
#include "data/corpus/paths.h"
#include "support/files.h"
#include "support/first_error.h"
#include "support/text.h"

namespace braid::data {
namespace {

// An error here is one that opening the data reports, or that does not matter to it.
Paths files_if_any(const Paths& paths, DataFormat format) {
  Paths files;
  FirstError().attempt([&] { files = find_files(paths, format); });
  return files;
}

std::string name_within(const std::filesystem::path& folder, const std::filesystem::path& path) {
  return folder.empty() ? path : path.lexically_relative(folder);
}

}  // namespace

// Returns what it has removed.
Paths FileLister::remove_validation(Paths& files) const {
  std::error_code ignored;
  std::set<std::filesystem::path> validation;
  for (const SourceConfig& source : data_.sources) {
    for (const auto& file : files_if_any(source.validation, source.corpus.format)) {
      validation.insert(std::filesystem::weakly_canonical(file, ignored));
    }
  }
  Paths removed;
  std::erase_if(files, [&](const std::filesystem::path& file) {
    if (validation.empty() || !validation.contains(std::filesystem::weakly_canonical(file, ignored))) {
      return false;
    }
    removed.push_back(file);
    return true;
  });
  return removed;
}

std::string FileLister::date() {
  if (known_[pinned_date].empty()) {
    known_[pinned_date] = {todays_date()};
  }
  return (lists_[pinned_date] = known_[pinned_date]).front();
}

Paths FileLister::expand(const SourceConfig& source, const Paths& paths, std::vector<std::string>& notes) {
  const DataFormat format = source.corpus.format;
  const std::string role = fmt::format("{}.{}", &paths == &source.train ? "train" : "validation",
                                       &source - data_.sources.data() + 1);
  Paths all;
  for (size_t index = 0; index < paths.size(); ++index) {
    const std::filesystem::path& path = paths[index];
    const auto folder = pattern_folder(path);
    if (!folder) {
      all.push_back(path);
      continue;
    }
    const std::string key = fmt::format("{}.{}: {}", role, index + 1, name_within(*folder, path));
    Paths files;
    for (const std::string& name : known_[key]) {
      files.push_back(*folder / name);
    }
    const auto is_gone = [&](const std::filesystem::path& file) {
      return is_absent(content_file(file, format));
    };
    const bool is_known = !files.empty() && std::ranges::none_of(files, is_gone);
    Paths matches = is_known ? files_if_any({path}, format) : find_files({path}, format);
    const Paths held_out = &paths == &source.train ? remove_validation(matches) : Paths();
    if (!is_known) {
      files = matches;
    }
    if (files.empty()) {
      throw bad_input("{} matches only validation files; name others to train on", path.string());
    }
    if (const auto more = std::ssize(matches) - std::ssize(files); more > 0) {
      notes.push_back(
          fmt::format("{} matches {} that the run did not begin with, and the run keeps its own list; "
                      "--allow-change data takes all",
                      path.string(), counted(more, "file")));
    }
    if (!held_out.empty() && std::ranges::count(files, held_out.front()) == 0) {
      has_left_out_ = true;
      notes.push_back(fmt::format("{} also matches the validation data in {}, which is left out of training",
                                  path.string(), name_of(held_out)));
    }
    std::vector<std::string>& names = lists_[key];
    for (const std::filesystem::path& file : files) {
      names.push_back(name_within(*folder, file));
    }
    all.insert(all.end(), files.begin(), files.end());
  }
  return all;
}

FileLists list_data_files(const DataConfig& data, const FileLists& pinned) {
  FileLister lister(data, pinned);
  std::vector<std::string> ignored;
  for (const SourceConfig& source : data.sources) {
    if (!has_files(source.corpus.format)) {
      continue;
    }
    lister.expand(source, source.train, ignored);
    lister.expand(source, source.validation, ignored);
    if (has_records(source.corpus.format)) {
      lister.date();
    }
  }
  return lister.lists();
}

Paths content_files(const DataConfig& data) {
  Paths files;
  for (const SourceConfig& source : data.sources) {
    const DataFormat format = source.corpus.format;
    for (const Paths* paths : {&source.train, &source.validation}) {
      if (format == DataFormat::custom) {
        files.insert(files.end(), paths->begin(), paths->end());
      }
      for (const auto& file : files_if_any(*paths, format)) {
        files.push_back(content_file(file, format));
      }
    }
  }
  return files;
}

}  // namespace braid::data
