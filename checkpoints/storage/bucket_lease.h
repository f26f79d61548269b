// The lease of a folder of checkpoints in a bucket.
#pragma once

#include <atomic>
#include <mutex>

#include "checkpoints/storage/lease.h"
#include "support/object_store.h"
#include "support/ticker.h"

namespace braid::checkpoints {

inline constexpr const char* lease_object = ".writer";

/// The exclusive right to write in one folder of a bucket.
///
/// The lease is the `lease_object`, which each holder replaces only on the condition that it is unchanged.
/// No request can depend on another object than its own, so the holder records each change in the lease
/// before making it, and a successor settles what it finds there:
///
/// - A write is a multipart upload, which the successor aborts.
/// - A deletion is finished by the successor, which also avoids that name, as requests for it may still come.
///
/// So a stale holder is fenced off, wherever it was stopped.
class BucketLease {
 public:
  /// It is bad input if another job is using the folder, or if the server ignores conditions.
  BucketLease(std::filesystem::path folder, LeaseTerms terms);
  BucketLease(const BucketLease&) = delete;
  BucketLease& operator=(const BucketLease&) = delete;
  ~BucketLease();

  // One thread at a time may call these three. They throw if another job has taken over.

  /// Settles any change that has failed, and renews the lease.
  void confirm();
  /// Writes a small object, whose `key` is relative to the folder.
  void write(const std::string& key, std::string_view content, const Precondition& precondition);
  /// Deletes a subfolder, starting with its manifest.
  void discard(const std::string& name);

  /// The subfolder that this holder, or else the last, has begun to fill and has not committed. A new name is
  /// stored by the next `confirm`. They are for the thread that makes the changes.
  const std::string& draft() const { return draft_; }
  void set_draft(const std::string& name);

  /// Whether an earlier holder may still be deleting that subfolder.
  bool is_retired(const std::string& name) const;
  /// Whether another job is known to have taken over. It makes no request.
  bool is_lost() const { return is_lost_; }

 private:
  struct Change {
    std::string upload_key;
    std::string upload_id;
    std::string discarded;
  };
  struct Record;

  void claim();
  std::optional<Record> read() const;
  bool try_to_write(const Precondition& precondition);
  std::unique_lock<std::timed_mutex> lock_unless_cancelled();
  void renew(const std::optional<Change>& change);
  void settle();

  std::filesystem::path folder_;
  LeaseTerms terms_;
  std::string id_;
  std::vector<std::string> retired_;
  std::timed_mutex mutex_;  // Held during a renewal. The renewing thread only reads the next two.
  Change change_;
  std::string draft_;
  std::string version_;
  int64_t renewals_ = 0;
  bool is_released_ = false;
  std::atomic<bool> is_lost_ = false;
  std::stop_source stop_renewing_;
  std::unique_ptr<Ticker> renewer_;
};

/// Throws bad input unless the server refuses writes whose condition does not hold. It leaves an object at
/// `probe`.
void require_conditional_writes(const std::filesystem::path& probe);

}  // namespace braid::checkpoints
