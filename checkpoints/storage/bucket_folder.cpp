#include "checkpoints/storage/bucket_folder.h"

#include <algorithm>

#include "checkpoints/storage/entries.h"
#include "support/first_error.h"
#include "support/object_transfer.h"

namespace braid::checkpoints {
namespace {

namespace fs = std::filesystem;

// "step-00000001/keep" gives "step-00000001" and "keep".
std::pair<std::string, std::string> split_off_entry(const std::string& key) {
  const size_t slash = key.find('/');
  return {key.substr(0, slash), slash == std::string::npos ? "" : key.substr(slash + 1)};
}

// Other jobs, and other programs, may be uploading to subfolders.
bool is_own_upload(const std::string& key) {
  const std::string entry = split_off_entry(key).first;
  return step_of_entry(entry) || entry.starts_with(aside_prefix) || entry.starts_with(rewind_prefix) ||
         entry == ".probe";
}

std::vector<std::string> steps_without_manifest(const fs::path& folder) {
  std::map<std::string, bool> has_manifest;
  for (const ObjectInfo& object :
       object_store().list(folder, {.prefix = std::string(step_prefix), .is_recursive = true})) {
    const auto [entry, file] = split_off_entry(object.name);
    has_manifest[entry] |= file == manifest_name;
  }
  std::vector<std::string> names;
  for (const auto& [entry, is_committed] : has_manifest) {
    if (!is_committed && step_of_entry(entry)) {
      names.push_back(entry);
    }
  }
  return names;
}

}  // namespace

BucketFolder::BucketFolder(const fs::path& path, const LeaseTerms& terms)
    : Folder(path), lease_(path, terms) {
  clean_up();
  // A user may be copying it, or may still have the manifest.
  for (const std::string& name : steps_without_manifest(path)) {
    terms.notify(fmt::format("{} is ignored, as it has no {}; put that back, or delete the folder",
                             (path / name).string(), manifest_name));
  }
}

// The lease is confirmed after the listing, so none of those uploads is a successor's.
void BucketFolder::clean_up() {
  ObjectStore& store = object_store();
  const std::vector<Upload> uploads = store.uploads_in(path());
  lease_.confirm();
  for_each_in_parallel(uploads.size(), [&](size_t index) {
    if (is_own_upload(uploads[index].url.lexically_relative(path()))) {
      store.abort(uploads[index]);
    }
  });
  if (const std::string draft = lease_.draft();
      !draft.empty() && !store.stat(path() / draft / manifest_name)) {
    lease_.discard(draft);
  }
  lease_.set_draft("");
  has_leftovers_ = false;
}

bool BucketFolder::has(const std::string& name) const {
  return lease_.is_retired(name) || object_store().stat(path() / name / manifest_name);
}

fs::path BucketFolder::begin_draft(const std::string& name) {
  const bool is_in_the_way = is_folder(path() / name);
  if (has_leftovers_ || is_in_the_way) {
    clean_up();
  }
  if (lease_.is_retired(name)) {
    throw failure(
        "cannot write {}, as an earlier job was stopped while deleting it, and may yet go on. Use another "
        "folder, or delete {} once no job is running",
        (path() / name).string(), (path() / lease_object).string());
  }
  // These may be a user's objects, or late ones of a stale job's ranks.
  if (is_in_the_way && !has(name)) {
    rename(name, aside_name(name));
  }
  has_leftovers_ = true;
  lease_.set_draft(name);
  lease_.confirm();
  return name;
}

// A commit that seemed to fail may have been made, so only a folder without a manifest is deleted.
void BucketFolder::drop_draft(const fs::path& /*draft*/) {
  manifest_.clear();
  if (has_leftovers_) {
    FirstError().attempt([&] { clean_up(); });
  }
}

void BucketFolder::add(const fs::path& draft, const std::string& file, std::string_view text) {
  if (file == manifest_name) {
    manifest_ = text;
  } else {
    annotate(draft, file, text);
  }
}

// Other ranks have uploaded the shards, perhaps to other endpoints.
void BucketFolder::seal(const fs::path& draft) {
  const std::vector<ObjectInfo> objects = object_store().list(path() / draft, {});
  for (const Manifest::Shard& shard : parse_manifest(manifest_, draft).shards) {
    const auto object = std::ranges::lower_bound(objects, shard.file, {}, &ObjectInfo::name);
    if (object == objects.end() || object->name != shard.file || object->bytes != shard.bytes) {
      throw failure("{} was uploaded, but is not in the bucket", (path() / draft / shard.file).string());
    }
  }
}

void BucketFolder::publish(const fs::path& /*draft*/, const std::string& name) {
  lease_.write(fs::path(name) / manifest_name, manifest_, no_object);
  has_leftovers_ = false;
}

void BucketFolder::annotate(const std::string& name, const std::string& file, std::string_view text) {
  lease_.write(fs::path(name) / file, text, std::nullopt);
}

void BucketFolder::mark(const std::string& name) {
  if (is_absent(path() / name)) {
    lease_.write(name, "", std::nullopt);
  }
}

void BucketFolder::rename(const std::string& name, const std::string& new_name) {
  lease_.confirm();
  std::vector<ObjectInfo> objects = object_store().list(path() / name, {.is_recursive = true});
  std::ranges::stable_partition(objects,
                                [](const ObjectInfo& object) { return object.name != manifest_name; });
  for (const ObjectInfo& object : objects) {
    copy_object(path() / name / object.name, object.bytes, path() / new_name / object.name);
  }
  if (!objects.empty()) {
    lease_.discard(name);
  }
}

void BucketFolder::discard(const std::string& name) { lease_.discard(name); }

}  // namespace braid::checkpoints
