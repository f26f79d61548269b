// The AWS SDK's client: its configuration, and the retries and errors of its requests.
#pragma once

#include <aws/core/auth/AWSCredentialsProvider.h>
#include <aws/s3/S3Client.h>

#include <map>
#include <mutex>

#include "support/object_store.h"

namespace braid {

class S3Connection {
 public:
  using Failure = std::optional<Aws::S3::S3Error>;

  struct Request {
    const char* verb;  ///< For errors: "read".
    const ObjectName& name;
    /// HTTP statuses that answer the request, and are no error.
    std::vector<int> answers;
  };

  struct Reply {
    int status = 200;  ///< Or else one of the `answers`.
    bool was_retried = false;
  };

  S3Connection();

  const std::string& endpoint() const { return endpoint_; }

  /// Calls `attempt` until it succeeds, is answered, or has failed for good.
  Reply send(const Request& request, const std::function<Failure(const Aws::S3::S3Client&)>& attempt);

  /// A failure that is retried.
  static Failure bad_response(const char* message);

 private:
  struct Bucket {
    std::shared_ptr<Aws::S3::S3Client> client;
    std::string region;
    bool has_answered = false;
    bool is_down = false;  // The last request ran out of attempts.
  };

  Bucket bucket_named(const std::string& name);
  void connect(Bucket& bucket, const std::string& region) const;
  bool follow_to_region(const std::string& name, const std::string& region, const Aws::S3::S3Error& error);
  void record(const std::string& name, bool is_down);
  std::string describe(const Request& request, const Aws::S3::S3Error& error) const;

  Aws::S3::S3ClientConfiguration config_;
  std::shared_ptr<Aws::Auth::AWSCredentialsProvider> credentials_;
  std::string endpoint_;
  int64_t max_attempts_;
  double timeout_seconds_;
  std::mutex mutex_;
  std::map<std::string, Bucket> buckets_;
};

}  // namespace braid
