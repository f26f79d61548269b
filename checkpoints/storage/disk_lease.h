// The lease of a folder of checkpoints on a file system.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>

#include "checkpoints/storage/lease.h"
#include "support/files.h"
#include "support/ticker.h"

namespace braid::checkpoints {

/// The exclusive right to write in one folder of checkpoints. It needs only atomic renames from the file
/// system.
///
/// The holder has the newest `.writer-N`, in which it keeps touching a heartbeat file. A job that sees the
/// heartbeat stop may take over, and first deletes the holder's *workspace*. Every change to a checkpoint is
/// a rename whose path leads through that workspace. So a stale holder is fenced off, and can change nothing.
class DiskLease {
 public:
  /// Creates the folder if necessary. It is bad input if another job is using it.
  DiskLease(std::filesystem::path folder, LeaseTerms terms);
  DiskLease(const DiskLease&) = delete;
  DiskLease& operator=(const DiskLease&) = delete;
  ~DiskLease();

  /// Relative to the folder. Throws if another job has taken over. A folder that was deleted is claimed anew.
  std::filesystem::path workspace();

  /// Whether another job is known to have taken over. It touches no file.
  bool is_lost() const { return is_lost_; }

 private:
  struct Writer;

  void claim();
  bool try_to_succeed(const Writer& predecessor);
  void wait_until_gone(const Writer& holder) const;
  bool is_another(const Writer& writer) const;
  bool has_workspace() const;
  void renew();

  std::filesystem::path folder_;
  LeaseTerms terms_;
  std::mutex mutex_;
  int64_t number_ = 0;
  std::string signature_;  // The content of the heartbeat file.
  std::filesystem::path workspace_;
  std::unique_ptr<File> heartbeat_file_;
  std::atomic<bool> is_lost_ = false;
  std::unique_ptr<Ticker> renewer_;
};

}  // namespace braid::checkpoints
