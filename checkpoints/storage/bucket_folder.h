// A folder of checkpoints in a bucket. Objects cannot be renamed, so a draft is the checkpoint's own folder
// without a manifest, and the commit writes that.
#pragma once

#include "checkpoints/storage/bucket_lease.h"
#include "checkpoints/storage/folder.h"

namespace braid::checkpoints {

class BucketFolder final : public Folder {
 public:
  /// Deletes the draft that the lease records, and the unfinished uploads of earlier jobs.
  BucketFolder(const std::filesystem::path& path, const LeaseTerms& terms);

  bool is_taken_over() const override { return lease_.is_lost(); }
  bool has(const std::string& name) const override;

  /// There is one draft at a time, and it is published under the same name.
  std::filesystem::path begin_draft(const std::string& name) override;
  void drop_draft(const std::filesystem::path& draft) override;
  void add(const std::filesystem::path& draft, const std::string& file, std::string_view text) override;
  void seal(const std::filesystem::path& draft) override;
  void publish(const std::filesystem::path& draft, const std::string& name) override;

  void annotate(const std::string& name, const std::string& file, std::string_view text) override;
  void mark(const std::string& name) override;
  /// It copies the checkpoint within the server, and then discards it.
  void rename(const std::string& name, const std::string& new_name) override;
  void discard(const std::string& name) override;

 private:
  void clean_up();

  BucketLease lease_;
  std::string manifest_;  // Of the draft.
  bool has_leftovers_ = true;
};

}  // namespace braid::checkpoints
