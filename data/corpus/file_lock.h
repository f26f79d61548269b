// A file lock, so that only one process builds a cache file.
#pragma once

#include <filesystem>
#include <memory>

namespace braid::data {

/// The exclusive right, among processes and threads, to write a temporary file. The lock is on the file
/// itself, so it ends with its holder, however that dies. Destroying the claim removes the file, unless it
/// was renamed.
class FileLock {
 public:
  /// Creates the file if necessary. Null if another holds it.
  static std::unique_ptr<FileLock> attempt(const std::filesystem::path& path,
                                           std::filesystem::perms withheld = {});
  /// Creates the folder if necessary, and waits for the claim. A long wait is announced, unless `task` is
  /// empty.
  static std::unique_ptr<FileLock> await(const std::filesystem::path& path, std::filesystem::perms withheld,
                                         std::string task);

  /// Takes over the descriptor.
  FileLock(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  bool is_still_named() const;

  std::filesystem::path path_;
  int descriptor_;
  bool is_locked_ = false;
};

}  // namespace braid::data
