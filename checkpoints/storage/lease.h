// The lease that keeps two jobs from writing to the same folder of checkpoints.
#pragma once

#include <atomic>
#include <filesystem>
#include <memory>

#include "support/files.h"
#include "support/ticker.h"

namespace braid::checkpoints {

/// The exclusive right to write in one folder of checkpoints. It needs only atomic renames from the file
/// system, and compares no clocks.
///
/// The holder has the newest `.writer-N`, in which it keeps touching a heartbeat file. A job that sees the
/// heartbeat stop may take over, and first deletes the holder's *workspace*. Every change to a checkpoint is
/// a rename whose path leads through that workspace. So a stale holder is fenced off, and can change nothing.
class Lease {
 public:
  struct Terms {
    std::string job;              ///< The same on all of a job's ranks, and on no others.
    double timeout_seconds = 10;  ///< The lease expires after this long without a heartbeat.
    std::function<void(const std::string&)> notify = [](const std::string& /*why it waits*/) {};
    /// Jobs that are known to have ended, whose leases are taken over without waiting.
    std::vector<std::string> predecessors;
    /// A job whose name starts with this is the other side of a network partition, and is waited for, not
    /// refused.
    std::string lineage;
  };

  /// Creates the folder if necessary. It is bad input if another job is using it.
  Lease(std::filesystem::path folder, Terms terms);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease();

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
  Terms terms_;
  std::mutex mutex_;
  int64_t number_ = 0;
  std::string signature_;  // The content of the heartbeat file.
  std::filesystem::path workspace_;
  std::unique_ptr<File> heartbeat_file_;
  std::atomic<bool> is_lost_ = false;
  std::unique_ptr<Ticker> renewer_;
};

}  // namespace braid::checkpoints
