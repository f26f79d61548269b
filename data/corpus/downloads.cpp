#include "data/corpus/downloads.h"

#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "data/corpus/file_lock.h"
#include "support/checksum.h"
#include "support/machine.h"
#include "support/object_transfer.h"
#include "support/terminal.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

// Each endpoint has a subfolder, which holds BUCKET/KEY.
fs::path downloads_folder() {
  const auto folder = user_cache("s3");
  if (!folder) {
    throw bad_input(
        "files in a bucket are downloaded to the user's cache, but there is none; set XDG_CACHE_HOME");
  }
  return absolute_path(*folder);
}

fs::path copy_of(const fs::path& url) {
  const fs::path root = downloads_folder();
  if (is_absent(root)) {
    make_folder(root);
    fs::permissions(root, fs::perms::owner_all);
  }
  return root / checksum_of(object_store().endpoint()).substr(0, 8) /
         absolute_path(url).native().substr(bucket_scheme.size());
}

// A note says which version the copy is, and would show a change to the copy itself.
void download(const fs::path& url, const ObjectInfo& object) {
  const fs::path copy = copy_of(url);
  const fs::path note = downloads_folder() / "versions" / checksum_of(copy.native());
  const auto describe = [&](const fs::path& file) {
    const FileStamp stamp = stamp_of(file).value_or(FileStamp());
    return fmt::format("{} {} {}", object.version, stamp.bytes, stamp.modified.count());
  };
  const auto is_current = [&] { return !is_absent(note) && read_bytes(note) == describe(copy); };
  if (is_current()) {
    return;
  }
  const fs::path partial = downloads_folder() / "unfinished" / (note.filename().string() + ".partial");
  const auto lock = FileLock::await(partial, {}, "");
  if (is_current()) {
    return;
  }
  const WaitNotice notice(
      [&] { return fmt::format("{} ({}) to download", url.string(), format_bytes(object.bytes)); });
  File file(partial, File::Mode::create);
  read_in_order(ObjectReader(url, object), [&](std::span<const std::byte> bytes) { file.write(bytes); });
  file.sync();
  make_folder(note.parent_path());
  write_text(note, describe(partial));
  make_folder(copy.parent_path());
  rename_entry(partial, copy);
}

// How a key relates to a pattern.
struct KeyMatch {
  bool matches = false;
  fs::path rest;  // Of the key, if the pattern matches one of its folders.
};

// Part by part, as on a disk.
KeyMatch match_key(const fs::path& pattern, const fs::path& key) {
  auto part = key.begin();
  for (const fs::path& wanted : pattern) {
    if (part == key.end() || (wanted != *part && ::fnmatch(wanted.c_str(), part->c_str(), FNM_PERIOD) != 0)) {
      return {};
    }
    ++part;
  }
  KeyMatch match{.matches = true};
  for (; part != key.end(); ++part) {
    match.rest /= *part;
  }
  return match;
}

bool is_half_of_megatron_pair(const fs::path& path) {
  return path.extension() == ".bin" || path.extension() == ".idx";
}

// Either half of a pair, or their common prefix, stands for both.
KeyMatch match_data(const fs::path& pattern, fs::path key) {
  KeyMatch match = match_key(pattern, key);
  if (match.matches || !is_half_of_megatron_pair(key)) {
    return match;
  }
  const auto is_match = [&](const char* extension) {
    return match_key(pattern, fs::path(key).replace_extension(extension)).matches;
  };
  return {.matches = is_match("") || is_match(key.extension() == ".bin" ? ".idx" : ".bin")};
}

// A key may hold what no path can, such as "..".
bool is_plain_key(const fs::path& key) {
  return key.is_relative() && *key.begin() != ".." && key.lexically_normal().native() == key.native();
}

// Or a local pattern would still match the copies of objects that are gone.
void remove_other_copies(const fs::path& folder, const fs::path& pattern,
                         const std::vector<ObjectInfo>& objects) {
  std::vector<fs::path> others;
  std::error_code ignored;
  for (fs::recursive_directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    const fs::path key = entry->path().lexically_relative(folder);
    if (entry->is_regular_file(ignored) && match_data(pattern, key).matches &&
        !std::ranges::binary_search(objects, key.native(), {}, &ObjectInfo::name)) {
      others.push_back(entry->path());
    }
  }
  std::ranges::for_each(others, remove_tree);
}

void refuse_folders(const fs::path& folder, const fs::path& pattern, const std::vector<ObjectInfo>& objects) {
  for (const ObjectInfo& object : objects) {
    const std::string rest = match_data(pattern, object.name).rest;
    const std::string subfolder = object.name.substr(0, object.name.size() - rest.size());
    if (!rest.empty() &&
        !std::ranges::binary_search(objects, subfolder + "state.json", {}, &ObjectInfo::name)) {
      const std::string names = "*" + fs::path(rest).extension().string();
      throw bad_input(R"({} is a folder, but data is read from files; name one, or a pattern such as "{}")",
                      (folder / subfolder).string(), (folder / subfolder / names).string());
    }
  }
}

}  // namespace

fs::path local_file(const fs::path& path) {
  if (!is_in_bucket(path)) {
    return path;
  }
  const ObjectReader reader(path);
  download(path, {.bytes = reader.size(), .version = reader.version()});
  return copy_of(path);
}

fs::path local_data(const fs::path& path, bool takes_folders) {
  if (!is_in_bucket(path)) {
    return path;
  }
  // One listing finds every match: it starts with the part of the key that is certain.
  const ObjectName name(path);
  if (std::ranges::count(fs::path(name.key), "**") > 0) {
    throw bad_input("{} has **, but patterns do not search folders to any depth; write * for each level",
                    path.string());
  }
  const std::string stem =
      is_half_of_megatron_pair(name.key) ? fs::path(name.key).replace_extension().string() : name.key;
  const fs::path certain = stem.substr(0, stem.find_first_of("*?["));
  const fs::path folder = fs::path(std::string(bucket_scheme) + name.bucket) / certain.parent_path();
  const fs::path pattern =
      certain.has_parent_path() ? name.key.substr(certain.parent_path().native().size() + 1) : name.key;
  std::vector<ObjectInfo> objects =
      object_store().list(folder, {.prefix = certain.filename(), .is_recursive = true});
  std::erase_if(objects, [&](const ObjectInfo& object) {
    return !is_plain_key(object.name) || !match_data(pattern, object.name).matches;
  });
  if (objects.empty()) {
    throw bad_input("no object matches {}; check the bucket and the name", path.string());
  }
  if (!takes_folders) {
    refuse_folders(folder, pattern, objects);
  }
  remove_other_copies(copy_of(folder), pattern, objects);
  // A large object's own parts are fetched in parallel.
  const auto large =
      std::ranges::partition(objects, [](const ObjectInfo& object) { return object.bytes <= part_bytes; });
  for_each_in_parallel(objects.size() - large.size(),
                       [&](size_t index) { download(folder / objects[index].name, objects[index]); });
  for (const ObjectInfo& object : large) {
    download(folder / object.name, object);
  }
  return copy_of(path);
}

fs::path original_path(const fs::path& path) {
  const auto cache = user_cache("s3");
  const std::string root = cache ? (absolute_path(*cache) / "").string() : "";
  const size_t slash = path.native().find('/', root.size());
  if (!cache || !path.native().starts_with(root) || slash == std::string::npos) {
    return path;
  }
  return std::string(bucket_scheme) + path.native().substr(slash + 1);
}

}  // namespace braid::data
