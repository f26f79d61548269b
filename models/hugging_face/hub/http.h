// The two requests that a download needs. In a build without libcurl, each is an `Unreachable`.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "support/error.h"

namespace braid::models::http {

/// No complete answer came. Another try may get one.
class Unreachable : public Error {
 public:
  explicit Unreachable(const std::string& message) : Error(ExitStatus::failed, message) {}
};

struct Request {
  std::string url;
  std::optional<std::string> token;  ///< It is not sent on to another host.
};

struct Response {
  long status = 0;
  std::map<std::string, std::string> headers;  ///< By name, in lower case.

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

/// It follows no redirect.
Response head(const Request& request);

/// Passes the body, from `offset` on, to `on_data`, if the status is 2xx.
Response get(const Request& request, int64_t offset, const std::function<void(std::string_view)>& on_data);

}  // namespace braid::models::http
