#include "support/object_store.h"

#include <algorithm>
#include <atomic>

#include "support/stopwatch.h"

namespace braid {
namespace {

constexpr size_t max_key_bytes = 1024;

thread_local std::stop_token current_stop_token;
const Stopwatch uptime;
std::atomic<double> outage_deadline = 0;  // On `uptime`.

// Other servers than AWS allow capitals and underscores.
bool is_bucket_name(std::string_view name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '.' || letter == '_';
  };
  return name.size() >= 3 && name.size() <= 255 && std::ranges::all_of(name, is_allowed);
}

}  // namespace

ObjectName::ObjectName(const std::filesystem::path& url) {
  const std::string rest = url.native().substr(bucket_scheme.size());
  const size_t slash = std::min(rest.find('/'), rest.size());
  bucket = rest.substr(0, slash);
  // A secret key may hold slashes. The error does not quote the URL.
  if (bucket.find('@') != std::string::npos || rest.find("X-Amz-Signature=") != std::string::npos ||
      (bucket.find(':') != std::string::npos && rest.find('@') != std::string::npos)) {
    throw bad_input(
        "an s3:// URL must not hold credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_PROFILE");
  }
  if (!is_bucket_name(bucket)) {
    throw bad_input(
        "{} does not start with the name of a bucket; write s3://BUCKET/FOLDER, and give any endpoint in "
        "AWS_ENDPOINT_URL",
        url.string());
  }
  key = std::filesystem::path(rest.substr(slash)).lexically_normal().relative_path();
  if (key.ends_with('/')) {
    key.pop_back();
  }
  if (key.size() > max_key_bytes) {
    throw bad_input("{:.80}... has a key of {} bytes, but S3 allows {}; use a shorter one", url.string(),
                    key.size(), max_key_bytes);
  }
}

std::filesystem::path ObjectName::url() const {
  return fmt::format("{}{}{}{}", bucket_scheme, bucket, key.empty() ? "" : "/", key);
}

BucketError lacks_conditional_writes(const std::filesystem::path& url) {
  return {ExitStatus::bad_input,
          fmt::format("the server of {} does not support conditional writes (If-None-Match and If-Match), "
                      "which keep two jobs from overwriting each other; upgrade it, or use other storage",
                      url.string())};
}

CancellableRequests::CancellableRequests(std::stop_token token)
    : outer_(std::exchange(current_stop_token, std::move(token))) {}

CancellableRequests::~CancellableRequests() { current_stop_token = outer_; }

std::stop_token CancellableRequests::token() { return current_stop_token; }

WaitingOutOutages::WaitingOutOutages(double seconds)
    : outer_deadline_(outage_deadline.exchange(uptime.seconds() + seconds)) {}

WaitingOutOutages::~WaitingOutOutages() { outage_deadline = outer_deadline_; }

bool WaitingOutOutages::is_active() { return uptime.seconds() < outage_deadline; }

}  // namespace braid
