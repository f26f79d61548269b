// A file lock, so that only one process builds a cache file.
#pragma once

#include <filesystem>
#include <memory>

namespace braid {

/// The exclusive right, among processes and threads, to write a temporary file. The lock is on the file
/// itself, so it ends with its holder, however that dies. Destroying the claim removes the file, unless it
/// was renamed.
class Claim {
 public:
  /// Creates the file if necessary. Null if another holds it.
  static std::unique_ptr<Claim> attempt(const std::filesystem::path& path,
                                        std::filesystem::perms withheld = {});
  /// Creates the folder if necessary, and waits for the claim. A long wait is announced, unless `task` is
  /// empty.
  static std::unique_ptr<Claim> await(const std::filesystem::path& path, std::filesystem::perms withheld,
                                      std::string task);

  /// Takes over the descriptor.
  Claim(std::filesystem::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

 private:
  bool is_still_named() const;

  std::filesystem::path path_;
  int descriptor_;
  bool is_locked_ = false;
};

}  // namespace braid
