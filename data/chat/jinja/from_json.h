// Parses JSON into template values.
#pragma once

#include "data/chat/jinja/value.h"

namespace braid::data::text::jinja {

/// The text is not JSON.
class NotJson : public Error {
 public:
  NotJson(size_t place, std::string why)
      : Error(ExitStatus::bad_input, fmt::format("it is not valid JSON at byte {}: {}", place, why)),
        offset(place),
        reason(std::make_shared<std::string>(std::move(why))) {}

  size_t offset;
  std::shared_ptr<const std::string> reason;
};

/// Keeps the order of keys. A value beyond the limits of size and nesting is bad input, and so is a key that
/// an object has twice.
Value from_json(std::string_view text);

}  // namespace braid::data::text::jinja
