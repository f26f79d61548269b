// A folder of checkpoints on a file system, where a draft is a temporary folder, and the commit is a rename.
#pragma once

#include "checkpoints/storage/disk_lease.h"
#include "checkpoints/storage/folder.h"

namespace braid::checkpoints {

class DiskFolder final : public Folder {
 public:
  DiskFolder(const std::filesystem::path& path, LeaseTerms terms)
      : Folder(path), lease_(path, std::move(terms)) {}

  bool is_taken_over() const override { return lease_.is_lost(); }
  /// An entry that cannot be examined counts as present.
  bool has(const std::string& name) const override { return !is_absent(path() / name); }

  /// A draft may be published under any name. It is deleted if another job takes over.
  std::filesystem::path begin_draft(const std::string& name) override;
  void drop_draft(const std::filesystem::path& draft) override { remove_tree(path() / draft); }
  void add(const std::filesystem::path& draft, const std::string& file, std::string_view text) override;
  void seal(const std::filesystem::path& draft) override { sync_folder(path() / draft); }
  void publish(const std::filesystem::path& draft, const std::string& name) override;

  void annotate(const std::string& name, const std::string& file, std::string_view text) override;
  void mark(const std::string& name) override;
  void rename(const std::string& name, const std::string& new_name) override;
  void discard(const std::string& name) override;

  // Only disks have replicas, which these two repair.

  /// Moves a sealed draft's files into the checkpoint `name`, or publishes it if there is none.
  void merge(const std::filesystem::path& draft, const std::string& name);
  /// Moves one file of a checkpoint to the folder `aside`.
  void set_aside(const std::string& name, const std::string& file, const std::string& aside);

 private:
  std::filesystem::path fenced(const std::filesystem::path& entry);

  DiskLease lease_;
};

}  // namespace braid::checkpoints
