#include "runtime/data/file_lists.h"

#include "checkpoints/manifest.h"
#include "corpus/paths.h"
#include "support/files.h"
#include "support/first_error.h"
#include "support/privacy.h"
#include "support/text.h"

namespace braid {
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

Paths FileLister::expand(const SourceConfig& source, const Paths& paths, std::vector<std::string>& notes) {
  const DataFormat format = source.corpus.format;
  const std::string role = fmt::format("{}.{}", &paths == &source.train ? "train" : "validation",
                                       &source - job_.data.sources.data() + 1);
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
    for (const std::string& name : known_[key]) files.push_back(*folder / name);
    const auto is_gone = [&](const std::filesystem::path& file) {
      return is_absent(content_file(file, format));
    };
    if (files.empty() || std::ranges::any_of(files, is_gone)) {
      files = find_files({path}, format);
    } else if (const auto more = std::ssize(files_if_any({path}, format)) - std::ssize(files); more > 0) {
      notes.push_back(
          fmt::format("{} matches {} that the run did not begin with, and the run keeps its own list; "
                      "--allow-change data takes all",
                      path.string(), counted(more, "file")));
    }
    std::vector<std::string>& names = lists_[key];
    for (const std::filesystem::path& file : files) names.push_back(name_within(*folder, file));
    all.insert(all.end(), files.begin(), files.end());
  }
  return all;
}

FileLists data_files_of(const Job& job) {
  FileLister lister(job);
  std::vector<std::string> ignored;
  for (const SourceConfig& source : job.data.sources) {
    if (source.corpus.format == DataFormat::custom) continue;
    lister.expand(source, source.train, ignored);
    lister.expand(source, source.validation, ignored);
  }
  return lister.lists();
}

std::filesystem::perms withheld_from_output(const Job& job) {
  Paths sources;
  for (const SourceConfig& source : job.data.sources) {
    const DataFormat format = source.corpus.format;
    for (const Paths* paths : {&source.train, &source.validation}) {
      if (format == DataFormat::custom) sources.insert(sources.end(), paths->begin(), paths->end());
      for (const auto& file : files_if_any(*paths, format)) sources.push_back(content_file(file, format));
    }
  }
  if (job.model_folder) {
    const std::filesystem::path& folder = *job.model_folder;
    FirstError().attempt([&] {
      for (const std::string& name : names_in(folder)) {
        if (name.ends_with(".safetensors")) sources.push_back(folder / name);
      }
    });
  }
  if (job.initial_weights) {
    const std::filesystem::path& folder = *job.initial_weights;
    sources.push_back(folder / manifest_name);
    FirstError().attempt([&] {
      for (const std::string& name : names_in(folder)) sources.push_back(folder / name / manifest_name);
    });
  }
  std::filesystem::perms withheld = withheld_permissions(sources, job.output_dir);
  if (!job.checkpoint) return withheld;
  withheld |= withheld_permissions(sources, job.checkpoint->dir);
  if (job.checkpoint->shared_dir) withheld |= withheld_permissions(sources, *job.checkpoint->shared_dir);
  return withheld;
}

}  // namespace braid
