#include "models/hugging_face/hub/http.h"

namespace braid::models::http {

Response head(const Request& /*request*/) { throw Unreachable("this braid was built without libcurl"); }

Response get(const Request& request, int64_t /*offset*/,
             const std::function<void(std::string_view)>& /*on_data*/) {
  return head(request);
}

}  // namespace braid::models::http
