// Atomic, durable changes to one folder of checkpoints.
#pragma once

#include "checkpoints/storage/lease.h"

namespace braid::checkpoints {

/// The changes that a site's leader makes to its folder. Each is durable on return, and a crash at any point
/// leaves every `step-N` folder complete. Nothing here communicates. All paths are relative to the folder.
class Folder {
 public:
  Folder(std::filesystem::path path, Lease::Terms terms)
      : path_(path), lease_(std::move(path), std::move(terms)) {}

  const std::filesystem::path& path() const { return path_; }
  bool is_taken_over() const { return lease_.is_lost(); }
  /// An entry that cannot be examined counts as present.
  bool has(const std::filesystem::path& entry) const;

  /// Creates a temporary folder for a new checkpoint's files. It is deleted if another job takes over.
  std::filesystem::path begin_draft();
  void drop_draft(const std::filesystem::path& draft) const { remove_tree(path_ / draft); }

  /// Adds a file, such as the manifest. `seal` makes its name durable.
  void add(const std::filesystem::path& draft, const std::string& file, std::string_view text) const;
  void seal(const std::filesystem::path& draft) const { sync_folder(path_ / draft); }

  /// Gives a sealed draft, or any other entry, a name that must be free.
  void publish(const std::filesystem::path& entry, const std::string& name);
  /// Moves a sealed draft's files into the checkpoint `name`, or publishes it if there is none.
  void merge(const std::filesystem::path& draft, const std::string& name);

  /// Moves a checkpoint, or one file of it, to the folder `aside`, which no resume takes and nothing prunes.
  void set_aside(const std::string& name, const std::string& aside);
  void set_aside(const std::string& name, const std::string& file, const std::string& aside);

  /// Creates an empty marker entry, unless it exists.
  void mark(const std::string& name);

  void discard(const std::string& name);

 private:
  std::filesystem::path fenced(const std::filesystem::path& entry);

  std::filesystem::path path_;
  Lease lease_;
};

}  // namespace braid::checkpoints
