#include "cli/saved_model/staging_folder.h"

#include <unistd.h>

#include <algorithm>

#include "support/machine.h"
#include "support/object_transfer.h"

namespace braid::cli {

namespace fs = std::filesystem;

StagingFolder::StagingFolder(const fs::path& target)
    : target_(is_in_bucket(target) ? absolute_path(target) : absolute_path(target / "").parent_path()) {
  if (!is_absent(target_) && (!is_folder(target_) || !names_in(target_).empty())) {
    throw bad_input("{} is there already, and an export replaces nothing; name a new folder",
                    target.string());
  }
  if (is_in_bucket(target_)) {
    path_ = fs::temp_directory_path() / ("braid-export-" + random_id());
    make_new_folder(path_);
    fs::permissions(path_, fs::perms::owner_all);
    return;
  }
  make_folder(target_.parent_path());
  path_ = fmt::format("{}.partial-{}", target_.string(), ::getpid());
  make_new_folder(path_);
}

StagingFolder::~StagingFolder() { remove_tree(path_); }

void StagingFolder::finish() {
  if (is_in_bucket(target_)) {
    return upload();
  }
  sync_folder(path_);
  rename_entry(path_, target_);
  sync_folder(target_.parent_path());
}

// No reader takes the folder for a model until it has a config, so those come last.
void StagingFolder::upload() const {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path_)) {
    if (entry.is_regular_file()) {
      files.push_back(entry.path().lexically_relative(path_));
    }
  }
  std::ranges::stable_partition(files, [](const fs::path& file) {
    return file != "config.json" && file != "adapter_config.json" && file != "graph.json";
  });
  for (const fs::path& file : files) {
    upload_file(path_ / file, target_ / file);
  }
}

}  // namespace braid::cli
