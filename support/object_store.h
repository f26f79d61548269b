// Requests to an S3-compatible object store. An object's path is its URL: s3://BUCKET/KEY. A *folder* is the
// objects whose keys start with its own and a slash.
#pragma once

#include <cmath>
#include <stop_token>

#include "support/files.h"

namespace braid {

/// A request has failed, after any retries. It says nothing of the object, which may be intact.
class BucketError : public Unreadable {
 public:
  using Unreadable::Unreadable;
};

struct ObjectName {
  /// It is bad input if the URL is malformed. Repeated and final slashes are dropped, as in a path.
  explicit ObjectName(const std::filesystem::path& url);

  std::filesystem::path url() const;
  /// What the keys in this folder start with.
  std::string folder_prefix() const { return key.empty() ? "" : key + "/"; }

  std::string bucket;
  std::string key;
};

struct ObjectInfo {
  std::string name;  ///< In a listing, relative to the folder.
  int64_t bytes = 0;
  std::string version;  ///< Its ETag. Empty for a subfolder.
};

struct ListOptions {
  std::string prefix;  ///< Of the names.
  bool is_recursive = false;
  bool wants_only_one = false;
};

/// A multipart upload. Its object appears all at once, when it is completed.
struct Upload {
  std::filesystem::path url;
  std::string id;
  std::string token;  ///< Stored with the object, so that a retry can tell whether it was this upload's.
};

/// What a conditional write requires: the version that it replaces, or `no_object`.
using Precondition = std::optional<std::string>;
inline constexpr const char* no_object = "";

/// S3's limits on an upload. Only the last part may be under 5 MiB.
inline constexpr int64_t max_upload_parts = 10'000;

/// Any thread may call it. Requests that fail for a while are retried, and others throw `BucketError`.
class ObjectStore {
 public:
  virtual ~ObjectStore() = default;

  /// Empty for AWS itself. It holds no credentials.
  virtual std::string endpoint() const = 0;

  virtual std::optional<ObjectInfo> stat(const std::filesystem::path& url) = 0;
  /// Sorted by name.
  virtual std::vector<ObjectInfo> list(const std::filesystem::path& folder, const ListOptions& options) = 0;

  /// Reads a range. It is bad input if that version has been replaced or deleted.
  virtual void get(const std::filesystem::path& url, const std::string& version, int64_t offset,
                   std::span<std::byte> bytes) = 0;
  /// Returns the new version, or nothing if the precondition does not hold.
  virtual std::optional<std::string> put(const std::filesystem::path& url, std::string_view content,
                                         const Precondition& precondition) = 0;
  /// The object need not exist.
  virtual void remove(const std::filesystem::path& url) = 0;

  virtual Upload begin_upload(const std::filesystem::path& url) = 0;
  /// These return the part's ETag. Parts are numbered from 1. An empty range copies all of the source.
  virtual std::string put_part(const Upload& upload, int number, std::string_view content) = 0;
  virtual std::string copy_part(const Upload& upload, int number, const std::filesystem::path& source,
                                Range bytes) = 0;
  /// As `put`. It also returns nothing if the upload has been aborted.
  virtual std::optional<std::string> complete(const Upload& upload, const std::vector<std::string>& parts,
                                              const Precondition& precondition) = 0;
  /// On return, the upload is either complete or never will be.
  virtual void abort(const Upload& upload) = 0;
  /// The unfinished ones in a folder, at any depth.
  virtual std::vector<Upload> uploads_in(const std::filesystem::path& folder) = 0;
};

/// The one that AWS's environment variables and files describe.
ObjectStore& object_store();

BucketError lacks_conditional_writes(const std::filesystem::path& url);

/// While one exists, this thread's requests fail within about a second of a stop request on the token.
class CancellableRequests {
 public:
  explicit CancellableRequests(std::stop_token token);
  CancellableRequests(const CancellableRequests&) = delete;
  CancellableRequests& operator=(const CancellableRequests&) = delete;
  ~CancellableRequests();

  /// This thread's.
  static std::stop_token token();

 private:
  std::stop_token outer_;
};

/// While one exists, the process retries temporary failures, for up to `seconds`. It is for a job that is
/// recovering or stopping, and has nothing to do without the bucket. They may be nested.
class WaitingOutOutages {
 public:
  explicit WaitingOutOutages(double seconds = INFINITY);
  WaitingOutOutages(const WaitingOutOutages&) = delete;
  WaitingOutOutages& operator=(const WaitingOutOutages&) = delete;
  ~WaitingOutOutages();

  static bool is_active();

 private:
  double outer_deadline_;
};

}  // namespace braid
