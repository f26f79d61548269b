#include "models/hugging_face/hub/http.h"

#include <curl/curl.h>

#include <memory>

#include "support/first_error.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid::models::http {
namespace {

constexpr long timeout_seconds = 20;

class Transfer {
 public:
  explicit Transfer(const Request& request) : url_(request.url) {
    set(CURLOPT_URL, url_.c_str());
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_USERAGENT, "braid");
    set(CURLOPT_CONNECTTIMEOUT, timeout_seconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, 3 * timeout_seconds);
    set(CURLOPT_HEADERFUNCTION, &Transfer::on_header);
    set(CURLOPT_HEADERDATA, this);
    if (request.token) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.token->c_str());
    }
    for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
      if (const auto file = environment_variable(variable)) {
        set(CURLOPT_CAINFO, file->c_str());
      }
    }
  }

  Response head() && {
    set(CURLOPT_NOBODY, 1L);
    return perform();
  }

  Response get(int64_t offset, std::function<void(std::string_view)> on_data) && {
    offset_ = offset;
    on_data_ = std::move(on_data);
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 8L);
    if (offset > 0) {
      set(CURLOPT_RANGE, fmt::format("{}-", offset).c_str());
    }
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_body);
    set(CURLOPT_WRITEDATA, this);
    return perform();
  }

 private:
  void set(CURLoption option, auto value) { ::curl_easy_setopt(curl_.get(), option, value); }

  long status() const {
    long code = 0;
    ::curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  static size_t on_header(char* bytes, size_t /*one*/, size_t count, Transfer* self) {
    const std::string line = split_at({bytes, count}, "\r\n").front();
    if (const size_t colon = line.find(':'); colon != std::string::npos) {
      self->response_.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    }
    return count;
  }

  // A server that ignores the range sends all of the file, with the status 200.
  static size_t on_body(char* bytes, size_t /*one*/, size_t count, Transfer* self) {
    if (self->status() / 100 != 2) {
      return count;
    }
    const int64_t skipped = self->status() == 206 ? 0 : std::min(self->offset_, static_cast<int64_t>(count));
    self->offset_ -= skipped;
    size_t taken = 0;
    self->error_.attempt([&] {
      self->on_data_(std::string_view(bytes, count).substr(skipped));
      taken = count;
    });
    return taken;
  }

  Response perform() {
    const CURLcode result = ::curl_easy_perform(curl_.get());
    mark_progress();
    error_.rethrow();
    if (result != CURLE_OK) {
      throw Unreachable(::curl_easy_strerror(result));
    }
    response_.status = status();
    if (response_.status >= 500 || response_.status == 429) {
      throw Unreachable(fmt::format("the server answered {}", response_.status));
    }
    return response_;
  }

  std::unique_ptr<CURL, void (*)(CURL*)> curl_{::curl_easy_init(), &::curl_easy_cleanup};
  std::string url_;
  Response response_;
  int64_t offset_ = 0;
  std::function<void(std::string_view)> on_data_;
  FirstError error_;
};

}  // namespace

Response head(const Request& request) { return Transfer(request).head(); }

Response get(const Request& request, int64_t offset, const std::function<void(std::string_view)>& on_data) {
  return Transfer(request).get(offset, on_data);
}

}  // namespace braid::models::http
