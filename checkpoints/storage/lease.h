// The rules of the lease that keeps two jobs from writing to the same folder of checkpoints. It compares no
// clocks. disk_lease.h and bucket_lease.h apply them to each kind of storage.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace braid::checkpoints {

struct LeaseTerms {
  std::string job;              ///< The same on all of a job's ranks, and on no others.
  double timeout_seconds = 10;  ///< The lease expires after this long without a heartbeat.
  std::function<void(const std::string&)> notify = [](const std::string& /*why it waits*/) {};
  /// Jobs that are known to have ended, whose leases are taken over without waiting.
  std::vector<std::string> predecessors;
  /// A job whose name starts with this is the other side of a network partition, and is waited for, not
  /// refused.
  std::string lineage;
  /// Called just before the refusal, if another job is using the folder.
  std::function<void()> on_refusal = [] {};
};

struct LeaseHolder {
  std::string job;
  std::string description;
  /// A value that changes with each renewal. Empty if the holder is known to have gone.
  std::function<std::optional<std::string>()> heartbeat;
  double poll_seconds = 0;
};

/// Returns once the lease of `folder` may be taken over. It is bad input if another job is using it.
void wait_for_lease(const std::filesystem::path& folder, const LeaseTerms& terms, const LeaseHolder& holder);

/// "process 12 on node-a"
std::string describe_this_process();

}  // namespace braid::checkpoints
