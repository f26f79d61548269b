// The Hub's download protocol, and the layout of its cache.
#pragma once

#include <filesystem>

#include "models/hugging_face/hub/http.h"

namespace braid::models {

/// One model's files on the Hub, and its folder in the cache.
class HubRepository {
 public:
  explicit HubRepository(std::string name);

  static bool is_offline();
  static bool is_commit(std::string_view revision);

  /// Asks the Hub. A model or a revision that it does not have, or denies access to, is bad input.
  std::string commit_of(const std::string& revision) const;
  /// The commit that was last recorded, without asking the Hub.
  std::optional<std::string> cached_commit_of(const std::string& revision) const;
  void record(const std::string& revision, const std::string& commit) const;

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  /// Puts a file in the snapshot, and returns true, unless that commit has no such file.
  bool fetch(const std::string& commit, const std::string& file) const;

 private:
  struct FileInfo {
    std::string commit;
    std::string etag;
    int64_t bytes = 0;
  };

  http::Request request_for(const std::string& revision, const std::string& file) const;
  std::optional<FileInfo> look_up(const std::string& revision, const std::string& file) const;
  void download(const std::string& file, const FileInfo& info, const std::filesystem::path& blob) const;

  std::string name_;
  std::string endpoint_;
  std::filesystem::path folder_;
};

}  // namespace braid::models
