// The object store's operations as S3 requests.
#include <aws/core/utils/stream/PreallocatedStreamBuf.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListMultipartUploadsRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartCopyRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <algorithm>

#include "support/machine.h"
#include "support/s3_client.h"

namespace braid {
namespace {

namespace fs = std::filesystem;
namespace model = Aws::S3::Model;
using Aws::S3::S3Client;
using Failure = S3Connection::Failure;

constexpr const char* token_key = "braid-write";
constexpr int not_found = 404;
constexpr int precondition_failed = 412;
constexpr int not_implemented = 501;

// The SDK only reads a request's body, but takes it as a stream that could write.
class BodyStream final : public std::iostream {
 public:
  explicit BodyStream(std::string_view content)
      : std::iostream(&buffer_),
        buffer_(reinterpret_cast<unsigned char*>(const_cast<char*>(content.data())), content.size()) {}

 private:
  Aws::Utils::Stream::PreallocatedStreamBuf buffer_;
};

// Receives a range where it is wanted. The SDK parses an error's body from the same stream, so that must fit
// too.
class RangeBuffer final : public std::stringbuf {
 public:
  explicit RangeBuffer(std::span<std::byte> range) : rest_(range) {}

  bool is_exactly_full() const { return rest_.empty() && !has_overflowed_; }

 protected:
  std::streamsize xsputn(const char* data, std::streamsize count) override {
    constexpr std::streamsize max_error_bytes = 8192;
    std::stringbuf::xsputn(data, std::clamp<std::streamsize>(max_error_bytes - received_, 0, count));
    received_ += count;
    const size_t fitting = std::min<size_t>(count, rest_.size());
    std::ranges::copy(std::as_bytes(std::span(data, fitting)), rest_.begin());
    rest_ = rest_.subspan(fitting);
    has_overflowed_ |= std::cmp_less(fitting, count);
    return has_overflowed_ && received_ > max_error_bytes + count ? 0 : count;
  }

 private:
  std::span<std::byte> rest_;
  std::streamsize received_ = 0;
  bool has_overflowed_ = false;
};

template <class Request>
Request request_for(const ObjectName& name) {
  Request request;
  request.SetBucket(name.bucket);
  request.SetKey(name.key);
  return request;
}

template <class Request>
void require(Request& request, const Precondition& precondition) {
  if (precondition == no_object) {
    request.SetIfNoneMatch("*");
  } else if (precondition) {
    request.SetIfMatch(*precondition);
  }
}

std::string http_range(Range bytes) { return fmt::format("bytes={}-{}", bytes.begin, bytes.end - 1); }

// Moves a successful outcome's result to `result`.
template <class Outcome, class Result>
Failure take(Outcome outcome, Result& result) {
  if (!outcome.IsSuccess()) {
    return outcome.GetError();
  }
  result = outcome.GetResultWithOwnership();
  return std::nullopt;
}

class S3Store final : public ObjectStore {
 public:
  std::string endpoint() const override { return connection_.endpoint(); }

  std::optional<ObjectInfo> stat(const fs::path& url) override {
    const auto result = head(ObjectName(url));
    if (!result) {
      return std::nullopt;
    }
    return ObjectInfo{
        .name = url.filename(), .bytes = result->GetContentLength(), .version = result->GetETag()};
  }

  std::vector<ObjectInfo> list(const fs::path& folder, const ListOptions& options) override {
    const ObjectName name(folder);
    const std::string prefix = name.folder_prefix();
    auto request = model::ListObjectsV2Request().WithBucket(name.bucket).WithPrefix(prefix + options.prefix);
    if (!options.is_recursive) {
      request.SetDelimiter("/");
    }
    if (options.wants_only_one) {
      request.SetMaxKeys(2);  // The first may be the folder's own marker.
    }
    std::vector<ObjectInfo> found;
    // Consoles make an empty object whose key ends with a slash, to show a folder.
    const auto add = [&](const std::string& key, int64_t bytes, const std::string& version) {
      if (key.starts_with(prefix) && !key.ends_with('/') && key != prefix) {
        found.push_back({.name = key.substr(prefix.size()), .bytes = bytes, .version = version});
      }
    };
    while (true) {
      model::ListObjectsV2Result page;
      connection_.send({"list", name}, [&](const S3Client& client) {
        const Failure error = take(client.ListObjectsV2(request), page);
        const bool is_listing =
            !page.GetName().empty() &&
            (!page.GetIsTruncated() || (!page.GetNextContinuationToken().empty() &&
                                        page.GetNextContinuationToken() != request.GetContinuationToken()));
        return error || is_listing ? error : S3Connection::bad_response("its answer is not an S3 listing");
      });
      for (const model::Object& object : page.GetContents()) {
        add(object.GetKey(), object.GetSize(), object.GetETag());
      }
      for (const model::CommonPrefix& subfolder : page.GetCommonPrefixes()) {
        add(subfolder.GetPrefix().substr(0, subfolder.GetPrefix().size() - 1), 0, "");
      }
      if (!page.GetIsTruncated() || (options.wants_only_one && !found.empty())) {
        std::ranges::sort(found, {}, &ObjectInfo::name);
        return found;
      }
      request.SetContinuationToken(page.GetNextContinuationToken());
    }
  }

  void get(const fs::path& url, const std::string& version, int64_t offset,
           std::span<std::byte> bytes) override {
    if (bytes.empty()) {
      return;
    }
    const ObjectName name(url);
    const auto attempt = [&](const S3Client& client) -> Failure {
      RangeBuffer buffer(bytes);
      auto request = request_for<model::GetObjectRequest>(name);
      request.WithIfMatch(version).WithRange(http_range({offset, offset + std::ssize(bytes)}));
      request.SetResponseStreamFactory([&] { return Aws::New<std::iostream>("braid", &buffer); });
      model::GetObjectResult result;
      const Failure error = take(client.GetObject(request), result);
      return error || buffer.is_exactly_full()
                 ? error
                 : S3Connection::bad_response("it sent a range of another size");
    };
    if (connection_.send({"read", name, {not_found, precondition_failed}}, attempt).status != 200) {
      throw bad_input("{} was replaced or deleted while it was read", url.string());
    }
  }

  std::optional<std::string> put(const fs::path& url, std::string_view content,
                                 const Precondition& precondition) override {
    const ObjectName name(url);
    const std::string token = random_id();
    model::PutObjectResult result;
    const S3Connection::Reply reply =
        connection_.send({"write", name, refusals_of(precondition)}, [&](const S3Client& client) {
          auto request = request_for<model::PutObjectRequest>(name);
          request.AddMetadata(token_key, token);
          request.SetBody(std::make_shared<BodyStream>(content));
          require(request, precondition);
          return take(client.PutObject(request), result);
        });
    return reply.status == 200 ? result.GetETag() : after_refusal(name, reply, token);
  }

  void remove(const fs::path& url) override {
    const ObjectName name(url);
    model::DeleteObjectResult result;
    connection_.send({"delete", name, {not_found}}, [&](const S3Client& client) {
      return take(client.DeleteObject(request_for<model::DeleteObjectRequest>(name)), result);
    });
  }

  Upload begin_upload(const fs::path& url) override {
    const ObjectName name(url);
    const std::string token = random_id();
    auto request = request_for<model::CreateMultipartUploadRequest>(name);
    request.AddMetadata(token_key, token);
    model::CreateMultipartUploadResult result;
    connection_.send({"write", name}, [&](const S3Client& client) {
      return take(client.CreateMultipartUpload(request), result);
    });
    return {.url = name.url(), .id = result.GetUploadId(), .token = token};
  }

  std::string put_part(const Upload& upload, int number, std::string_view content) override {
    const ObjectName name(upload.url);
    model::UploadPartResult result;
    connection_.send({"write", name}, [&](const S3Client& client) {
      auto request = request_for<model::UploadPartRequest>(name);
      request.WithUploadId(upload.id).WithPartNumber(number).SetBody(std::make_shared<BodyStream>(content));
      return take(client.UploadPart(request), result);
    });
    return result.GetETag();
  }

  std::string copy_part(const Upload& upload, int number, const fs::path& source, Range bytes) override {
    const ObjectName name(upload.url);
    const ObjectName from(source);
    auto request = request_for<model::UploadPartCopyRequest>(name);
    request.WithUploadId(upload.id).WithPartNumber(number).WithCopySource(from.bucket + "/" + from.key);
    // AWS takes a range only of a source that is over 5 MB.
    if (!bytes.empty()) {
      request.SetCopySourceRange(http_range(bytes));
    }
    model::UploadPartCopyResult result;
    connection_.send({"write", name},
                     [&](const S3Client& client) { return take(client.UploadPartCopy(request), result); });
    return result.GetCopyPartResult().GetETag();
  }

  std::optional<std::string> complete(const Upload& upload, const std::vector<std::string>& parts,
                                      const Precondition& precondition) override {
    const ObjectName name(upload.url);
    model::CompletedMultipartUpload listed;
    for (int index = 0; index < std::ssize(parts); ++index) {
      listed.AddParts(model::CompletedPart().WithPartNumber(index + 1).WithETag(parts[index]));
    }
    auto request = request_for<model::CompleteMultipartUploadRequest>(name);
    request.WithUploadId(upload.id).WithMultipartUpload(listed);
    require(request, precondition);
    model::CompleteMultipartUploadResult result;
    const S3Connection::Reply reply =
        connection_.send({"write", name, refusals_of(no_object)}, [&](const S3Client& client) {
          // The status is sent before the work is done, so only the body shows success.
          const Failure error = take(client.CompleteMultipartUpload(request), result);
          return error || !result.GetETag().empty() ? error
                                                    : S3Connection::bad_response("its answer was cut short");
        });
    return reply.status == 200 ? result.GetETag() : after_refusal(name, reply, upload.token);
  }

  void abort(const Upload& upload) override {
    const ObjectName name(upload.url);
    const auto request = request_for<model::AbortMultipartUploadRequest>(name).WithUploadId(upload.id);
    model::AbortMultipartUploadResult result;
    connection_.send({"abort an upload to", name, {not_found}}, [&](const S3Client& client) {
      return take(client.AbortMultipartUpload(request), result);
    });
  }

  // MinIO takes a prefix for a whole key, so the listing starts from a marker instead.
  std::vector<Upload> uploads_in(const fs::path& folder) override {
    const ObjectName name(folder);
    const std::string prefix = name.folder_prefix();
    auto request = model::ListMultipartUploadsRequest().WithBucket(name.bucket);
    if (!prefix.empty()) {
      request.SetKeyMarker(prefix);
    }
    std::vector<Upload> found;
    while (true) {
      model::ListMultipartUploadsResult page;
      connection_.send({"list the uploads to", name}, [&](const S3Client& client) {
        return take(client.ListMultipartUploads(request), page);
      });
      for (const model::MultipartUpload& upload : page.GetUploads()) {
        if (upload.GetKey().starts_with(prefix)) {
          found.push_back(
              {.url = name.url() / upload.GetKey().substr(prefix.size()), .id = upload.GetUploadId()});
        }
      }
      if (!page.GetIsTruncated() || page.GetNextKeyMarker().substr(0, prefix.size()) > prefix ||
          page.GetNextUploadIdMarker() == request.GetUploadIdMarker()) {
        return found;
      }
      request.WithKeyMarker(page.GetNextKeyMarker()).WithUploadIdMarker(page.GetNextUploadIdMarker());
    }
  }

 private:
  static std::vector<int> refusals_of(const Precondition& precondition) {
    return precondition ? std::vector{not_found, precondition_failed, not_implemented} : std::vector<int>();
  }

  std::optional<model::HeadObjectResult> head(const ObjectName& name) {
    if (name.key.empty()) {
      return std::nullopt;
    }
    model::HeadObjectResult result;
    try {
      const S3Connection::Reply reply =
          connection_.send({"read", name, {not_found}}, [&](const S3Client& client) {
            const Failure error =
                take(client.HeadObject(request_for<model::HeadObjectRequest>(name)), result);
            return error || !result.GetETag().empty() ? error : S3Connection::bad_response("it sent no ETag");
          });
      return reply.status == 200 ? std::optional(result) : std::nullopt;
    } catch (const BucketError& error) {
      // The answer to a HEAD has no body, but that to a listing gives the cause.
      if (std::string_view(error.what()).find("No response body") != std::string_view::npos) {
        list(name.url(), {.wants_only_one = true});
      }
      throw;
    }
  }

  // If the answer to an earlier attempt was lost, the write has been refused because of itself.
  std::optional<std::string> after_refusal(const ObjectName& name, const S3Connection::Reply& reply,
                                           const std::string& token) {
    if (reply.status == not_implemented) {
      throw lacks_conditional_writes(name.url());
    }
    const auto object = reply.was_retried ? head(name) : std::nullopt;
    if (object && object->GetMetadata().contains(token_key) && object->GetMetadata().at(token_key) == token) {
      return object->GetETag();
    }
    return std::nullopt;
  }

  S3Connection connection_;
};

}  // namespace

ObjectStore& object_store() {
  static auto* const store = new S3Store;  // Threads may use it while the process exits.
  return *store;
}

}  // namespace braid
