#include "checkpoints/storage/disk_folder.h"

#include "support/first_error.h"
#include "support/machine.h"

namespace braid::checkpoints {

namespace fs = std::filesystem;

// Fencing: a path to the entry that stops resolving once another job has taken over.
fs::path DiskFolder::fenced(const fs::path& entry) { return path() / lease_.workspace() / "../.." / entry; }

// No name is used twice, as NFS clients remember names that were absent or have gone.
fs::path DiskFolder::begin_draft(const std::string& /*name*/) {
  fs::path draft = lease_.workspace() / ("draft-" + random_id());
  make_new_folder(path() / draft);
  return draft;
}

void DiskFolder::add(const fs::path& draft, const std::string& file, std::string_view text) {
  File added(path() / draft / file, File::Mode::create);
  added.write(text);
  added.sync();
}

void DiskFolder::publish(const fs::path& draft, const std::string& name) {
  rename_entry(path() / draft, path() / name);
  sync_folder(path());
}

void DiskFolder::merge(const fs::path& draft, const std::string& name) {
  if (!has(name)) {
    return publish(draft, name);
  }
  for (const std::string& file : names_in(path() / draft)) {
    rename_entry(path() / draft / file, path() / name / file);
  }
  sync_folder(path() / name);
  drop_draft(draft);
}

void DiskFolder::annotate(const std::string& name, const std::string& file, std::string_view text) {
  const fs::path draft = begin_draft(name);
  FirstError error;
  error.attempt([&] {
    add(draft, file, text);
    merge(draft, name);
  });
  drop_draft(draft);
  error.rethrow();
}

void DiskFolder::rename(const std::string& name, const std::string& new_name) {
  if (!has(name)) {
    return;
  }
  rename_entry(fenced(name), path() / new_name);
  sync_folder(path());
}

void DiskFolder::set_aside(const std::string& name, const std::string& file, const std::string& aside) {
  if (!has(fs::path(name) / file)) {
    return;
  }
  const fs::path source = fenced(fs::path(name) / file);
  make_folder(path() / aside);
  rename_entry(source, path() / aside / file);
  sync_folder(path() / aside);
}

void DiskFolder::mark(const std::string& name) {
  if (!has(name)) {
    publish(begin_draft(name), name);
  }
}

void DiskFolder::discard(const std::string& name) {
  if (!has(name)) {
    return;
  }
  const fs::path trash = path() / lease_.workspace() / ("doomed-" + random_id());
  rename_entry(path() / name, trash);
  // Or a power cut could bring back the name without the files.
  sync_folder(path());
  remove_tree(trash);
}

}  // namespace braid::checkpoints
