#pragma once

#include <filesystem>

namespace braid::cli {

/// A folder that is filled under another name, and deleted unless it is finished. For a target in a bucket,
/// it is in the temporary folder.
class StagingFolder {
 public:
  /// It is bad input if the target holds anything.
  explicit StagingFolder(const std::filesystem::path& target);
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder();

  const std::filesystem::path& path() const { return path_; }
  void finish();

 private:
  void upload() const;

  std::filesystem::path target_;
  std::filesystem::path path_;
};

}  // namespace braid::cli
