// Atomic, durable changes to one folder of checkpoints, on a file system or in a bucket.
#pragma once

#include <memory>

#include "checkpoints/storage/lease.h"

namespace braid::checkpoints {

/// The changes that a site's leader makes to its folder. Each is durable on return, and a crash at any point
/// leaves every checkpoint complete. Once another job has taken over the lease, none has any effect on a
/// checkpoint. Nothing here communicates. All paths are relative to the folder.
class Folder {
 public:
  explicit Folder(std::filesystem::path path) : path_(std::move(path)) {}
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  virtual ~Folder() = default;

  const std::filesystem::path& path() const { return path_; }
  /// As far as is known. Any thread may ask.
  virtual bool is_taken_over() const = 0;
  /// Whether the name is in use.
  virtual bool has(const std::string& name) const = 0;

  /// Returns a place for the files of the checkpoint `name`, where readers do not see them. Any rank may
  /// write shards there.
  virtual std::filesystem::path begin_draft(const std::string& name) = 0;
  /// Deletes what is left of it, and ignores errors.
  virtual void drop_draft(const std::filesystem::path& draft) = 0;

  /// Adds a small file, such as the manifest. `seal` makes its name durable.
  virtual void add(const std::filesystem::path& draft, const std::string& file, std::string_view text) = 0;
  virtual void seal(const std::filesystem::path& draft) = 0;
  /// The commit: makes a sealed draft the checkpoint `name`, which must be free.
  virtual void publish(const std::filesystem::path& draft, const std::string& name) = 0;

  /// Adds a small file to a checkpoint, or replaces one.
  virtual void annotate(const std::string& name, const std::string& file, std::string_view text) = 0;
  /// Creates an empty marker entry, unless it exists.
  virtual void mark(const std::string& name) = 0;

  /// These do nothing if there is no such checkpoint.
  virtual void rename(const std::string& name, const std::string& new_name) = 0;
  virtual void discard(const std::string& name) = 0;

 private:
  std::filesystem::path path_;
};

/// Takes the lease of a local folder or an s3:// URL.
std::unique_ptr<Folder> open_folder(const std::filesystem::path& path, const LeaseTerms& terms);

}  // namespace braid::checkpoints
