#include "checkpoints/storage/folder.h"

#include "support/machine.h"

namespace braid::checkpoints {

namespace fs = std::filesystem;

bool Folder::has(const fs::path& entry) const { return !is_absent(path_ / entry); }

// Fencing: a path to the entry that stops resolving once another job has taken over.
fs::path Folder::fenced(const fs::path& entry) { return path_ / lease_.workspace() / "../.." / entry; }

// No name is used twice, as NFS clients remember names that were absent or have gone.
fs::path Folder::begin_draft() {
  fs::path draft = lease_.workspace() / ("draft-" + random_id());
  make_new_folder(path_ / draft);
  return draft;
}

void Folder::add(const fs::path& draft, const std::string& file, std::string_view text) const {
  File added(path_ / draft / file, File::Mode::create);
  added.write(text);
  added.sync();
}

void Folder::publish(const fs::path& entry, const std::string& name) {
  rename_entry(entry.has_parent_path() ? path_ / entry : fenced(entry), path_ / name);
  sync_folder(path_);
}

void Folder::merge(const fs::path& draft, const std::string& name) {
  if (!has(name)) {
    return publish(draft, name);
  }
  for (const std::string& file : names_in(path_ / draft)) {
    rename_entry(path_ / draft / file, path_ / name / file);
  }
  sync_folder(path_ / name);
  drop_draft(draft);
}

void Folder::set_aside(const std::string& name, const std::string& aside) {
  if (has(name)) {
    publish(name, aside);
  }
}

void Folder::set_aside(const std::string& name, const std::string& file, const std::string& aside) {
  if (!has(fs::path(name) / file)) {
    return;
  }
  const fs::path source = fenced(fs::path(name) / file);
  make_folder(path_ / aside);
  rename_entry(source, path_ / aside / file);
  sync_folder(path_ / aside);
}

void Folder::mark(const std::string& name) {
  if (!has(name)) {
    publish(begin_draft(), name);
  }
}

void Folder::discard(const std::string& name) {
  if (!has(name)) {
    return;
  }
  const fs::path trash = path_ / lease_.workspace() / ("doomed-" + random_id());
  rename_entry(path_ / name, trash);
  // Or a power cut could bring back the name without the files.
  sync_folder(path_);
  remove_tree(trash);
}

}  // namespace braid::checkpoints
