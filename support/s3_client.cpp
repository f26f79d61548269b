#include "support/s3_client.h"

#include <aws/core/Aws.h>
#include <aws/core/auth/AWSCredentialsProviderChain.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/config/EndpointResolver.h>
#include <aws/core/http/HttpClientFactory.h>
#include <aws/core/http/curl/CurlHttpClient.h>
#include <aws/core/http/standard/StandardHttpRequest.h>
#include <curl/curl.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <random>

#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/stopwatch.h"
#include "support/terminal.h"
#include "support/text.h"

namespace braid {
namespace {

using Aws::S3::S3Error;

constexpr int64_t default_attempts = 10;
constexpr int64_t default_timeout_seconds = 20;
// In an outage, each request would otherwise wait through all of its own retries.
constexpr int64_t attempts_while_down = 2;
constexpr int timeouts_per_request = 3;
constexpr double first_backoff_seconds = 0.04;
constexpr double longest_backoff_seconds = 4;

// The SDK looks for a cancellation only while bytes are moving.
class CancellableHttpClient final : public Aws::Http::CurlHttpClient {
 public:
  using CurlHttpClient::CurlHttpClient;

 protected:
  void OverrideOptionsOnConnectionHandle(CURL* handle) const override {
    const curl_xferinfo_callback is_cancelled = [](void*, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
      return CancellableRequests::token().stop_requested() ? 1 : 0;
    };
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, is_cancelled);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L * 1024);
    curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, 512L * 1024);
  }
};

class HttpFactory final : public Aws::Http::HttpClientFactory {
 public:
  using HttpRequest = std::shared_ptr<Aws::Http::HttpRequest>;

  std::shared_ptr<Aws::Http::HttpClient> CreateHttpClient(
      const Aws::Client::ClientConfiguration& config) const override {
    return std::make_shared<CancellableHttpClient>(config);
  }
  HttpRequest CreateHttpRequest(const Aws::String& uri, Aws::Http::HttpMethod method,
                                const Aws::IOStreamFactory& streams) const override {
    return CreateHttpRequest(Aws::Http::URI(uri), method, streams);
  }
  HttpRequest CreateHttpRequest(const Aws::Http::URI& uri, Aws::Http::HttpMethod method,
                                const Aws::IOStreamFactory& streams) const override {
    auto request = std::make_shared<Aws::Http::Standard::StandardHttpRequest>(uri, method);
    request->SetResponseStreamFactory(streams);
    return request;
  }
  void InitStaticState() override { Aws::Http::CurlHttpClient::InitGlobalState(); }
};

// The SDK is never shut down, as any thread may be in a request when the process exits.
Aws::S3::S3ClientConfiguration start_sdk() {
  Aws::SDKOptions options;
  options.httpOptions.httpClientFactory_create_fn = [] { return std::make_shared<HttpFactory>(); };
  Aws::InitAPI(options);
  return {};
}

int64_t positive_variable(const char* name, int64_t usual) {
  constexpr int64_t most = 100'000;
  const std::string text = environment_variable(name).value_or("");
  const int64_t value = text.empty() ? usual : parse_integer(text).value_or(0);
  if (value < 1 || value > most) {
    throw BucketError(
        ExitStatus::bad_input,
        fmt::format("{} is {:?}, but it must be a whole number from 1 to {}", name, text, most));
  }
  return value;
}

int status_of(const S3Error& error) { return static_cast<int>(error.GetResponseCode()); }

bool is_network_error(const S3Error& error) {
  return error.GetErrorType() == Aws::S3::S3Errors::NETWORK_CONNECTION;
}

// A 409 is a conditional write that raced with another, and a 200 a response with an error in its body.
bool is_temporary(const S3Error& error) {
  constexpr std::array statuses{200, 408, 409, 429, 500, 502, 503, 504};
  constexpr std::array codes{"RequestTimeout", "IncompleteBody", "ExpiredToken", "BadDigest",
                             "XAmzContentSHA256Mismatch"};
  return is_network_error(error) || error.ShouldRetry() ||
         std::ranges::count(statuses, status_of(error)) > 0 ||
         std::ranges::count(codes, error.GetExceptionName()) > 0;
}

// Exponential backoff with jitter.
void back_off(int64_t failures) {
  thread_local std::minstd_rand generator(std::random_device{}());
  const double most =
      std::min(longest_backoff_seconds, first_backoff_seconds * std::exp2(static_cast<double>(failures - 1)));
  const std::chrono::duration<double> pause(std::uniform_real_distribution(most / 2, most)(generator));
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any().wait_for(lock, CancellableRequests::token(), pause, [] { return false; });
}

std::string without(std::string text, const std::string& secret) {
  for (size_t at = 0; !secret.empty() && (at = text.find(secret, at)) != std::string::npos; at += 3) {
    text.replace(at, secret.size(), "***");
  }
  return text;
}

}  // namespace

S3Connection::S3Connection()
    : config_(start_sdk()),
      credentials_(std::make_shared<Aws::Auth::DefaultAWSCredentialsProviderChain>()),
      endpoint_(Aws::Config::EndpointResolver::EndpointSource("s3", Aws::Auth::GetConfigProfileName())),
      max_attempts_(positive_variable("AWS_MAX_ATTEMPTS", default_attempts)),
      timeout_seconds_(static_cast<double>(positive_variable("BRAID_S3_TIMEOUT", default_timeout_seconds))) {
  if (endpoint_.find('@') != std::string::npos) {
    throw BucketError(ExitStatus::bad_input,
                      "the S3 endpoint's URL must not hold credentials; set AWS_ACCESS_KEY_ID and "
                      "AWS_SECRET_ACCESS_KEY");
  }
  config_.endpointOverride = endpoint_;
  config_.useVirtualAddressing = endpoint_.empty();
  config_.caFile = environment_variable("AWS_CA_BUNDLE").value_or("");
  config_.allowSystemProxy = true;
  config_.maxConnections = 64;
  config_.requestTimeoutMs = std::lround(1000 * timeout_seconds_);  // Without a byte moving.
  config_.connectTimeoutMs = std::min(5000L, config_.requestTimeoutMs);
  config_.disableExpectHeader = true;
  config_.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(0);
  // Many servers refuse the SDK's own checksums. TLS, or else the signature, covers each upload's content.
  config_.checksumConfig.requestChecksumCalculation = Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED;
  config_.checksumConfig.responseChecksumValidation = Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED;
}

void S3Connection::connect(Bucket& bucket, const std::string& region) const {
  Aws::S3::S3ClientConfiguration config = config_;
  config.region = bucket.region = region;
  bucket.client = std::make_shared<Aws::S3::S3Client>(credentials_, nullptr, config);
}

S3Connection::Bucket S3Connection::bucket_named(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  Bucket& bucket = buckets_[name];
  if (!bucket.client) {
    connect(bucket, config_.region);
  }
  return bucket;
}

// A bucket that is not in the `region` of the request names its own.
bool S3Connection::follow_to_region(const std::string& name, const std::string& region,
                                    const S3Error& error) {
  const auto header = error.GetResponseHeaders().find("x-amz-bucket-region");
  if (header == error.GetResponseHeaders().end() || header->second == region) {
    return false;
  }
  const std::scoped_lock lock(mutex_);
  connect(buckets_[name], header->second);
  return true;
}

void S3Connection::record(const std::string& name, bool is_down) {
  const std::scoped_lock lock(mutex_);
  buckets_[name].is_down = is_down;
  buckets_[name].has_answered |= !is_down;
}

S3Connection::Reply S3Connection::send(const Request& request,
                                       const std::function<Failure(const Aws::S3::S3Client&)>& attempt) {
  const std::string& name = request.name.bucket;
  std::optional<WaitNotice> notice;
  double failing_seconds = 0;
  for (int64_t attempts = 1;; ++attempts) {
    if (CancellableRequests::token().stop_requested()) {
      throw BucketError(ExitStatus::failed,
                        fmt::format("a request for {} was cancelled", request.name.url().string()));
    }
    const Bucket bucket = bucket_named(name);
    const Stopwatch attempting;
    const Failure error = attempt(*bucket.client);
    if (!error || (std::ranges::count(request.answers, status_of(*error)) > 0 && !is_network_error(*error) &&
                   error->GetErrorType() != Aws::S3::S3Errors::NO_SUCH_BUCKET)) {
      record(name, /*is_down=*/false);
      return {.status = error ? status_of(*error) : 200, .was_retried = attempts > 1};
    }
    if (CancellableRequests::token().stop_requested() ||
        (!bucket.has_answered && attempts < max_attempts_ && follow_to_region(name, bucket.region, *error))) {
      continue;
    }
    if (!is_temporary(*error)) {
      throw BucketError(ExitStatus::bad_input, describe(request, *error));
    }
    failing_seconds += std::min(attempting.seconds(), timeout_seconds_);
    const bool is_last =
        attempts >= std::min(max_attempts_, bucket.is_down ? attempts_while_down : INT64_MAX) ||
        failing_seconds >= timeouts_per_request * timeout_seconds_;
    if (is_last && !WaitingOutOutages::is_active()) {
      record(name, /*is_down=*/true);
      // A bucket that has never answered is most likely not set up correctly.
      throw BucketError(bucket.has_answered ? ExitStatus::failed : ExitStatus::bad_input,
                        describe(request, *error));
    }
    if (is_last && !notice) {
      notice.emplace([cause = describe(request, *error)] { return "the bucket: " + cause; });
    }
    mark_progress();
    back_off(attempts);
  }
}

S3Connection::Failure S3Connection::bad_response(const char* message) {
  return Aws::Client::AWSError(Aws::Client::CoreErrors::NETWORK_CONNECTION, "", message, true);
}

std::string S3Connection::describe(const Request& request, const S3Error& error) const {
  const Aws::Auth::AWSCredentials credentials = credentials_->GetAWSCredentials();
  const std::string server = endpoint_.empty() ? "AWS" : endpoint_;
  const std::string& code = error.GetExceptionName();
  std::string words = error.GetMessage();
  // The SDK puts this before the server's message, for each code that it does not know.
  if (const std::string preamble = "Unable to parse ExceptionName: " + code + " Message: ";
      words.starts_with(preamble)) {
    words.erase(0, preamble.size());
  }
  for (const std::string& secret :
       {credentials.GetAWSSecretKey(), credentials.GetSessionToken(), credentials.GetAWSAccessKeyId()}) {
    words = without(words, secret);
  }
  words = fmt::format("{:.300}", words.substr(0, words.find('\n')));
  std::string cause =
      fmt::format("{} answers {}{}: {}", server, status_of(error), code.empty() ? "" : " " + code,
                  words.substr(0, words.find_last_not_of('.') + 1));
  if (is_network_error(error) || status_of(error) < 0) {
    cause = fmt::format("{} cannot be reached ({}); check the network and AWS_ENDPOINT_URL{}", server, words,
                        endpoint_.empty() || endpoint_.find("://") != std::string::npos
                            ? ""
                            : ", which means https:// unless it starts with http://");
  } else if (error.GetErrorType() == Aws::S3::S3Errors::NO_SUCH_BUCKET) {
    cause =
        fmt::format("{} has no bucket named {}; create it, or correct the name", server, request.name.bucket);
  } else if (status_of(error) == 403 && credentials.IsEmpty()) {
    cause += fmt::format(
        "; no credentials were found in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which other nodes get "
        "only with --env, or for the profile {:?} in {}, which must have lower-case keys and no byte-order "
        "mark",
        Aws::Auth::GetConfigProfileName(),
        Aws::Auth::ProfileConfigFileAWSCredentialsProvider::GetCredentialsProfileFilename());
  } else if (credentials.GetAWSAccessKeyId().find_first_of(" \t\r\n") != std::string::npos) {
    cause += "; the access key's id has white space in it, so remove that";
  } else if (status_of(error) == 403) {
    cause += "; check the credentials and their permissions";
  }
  return fmt::format("cannot {} {}: {}", request.verb, request.name.url().string(), cause);
}

}  // namespace braid
