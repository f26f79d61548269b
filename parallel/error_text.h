#pragma once

#include <c10/util/Exception.h>

#include <string>

namespace braid {

/// What the error says, without the stack that LibTorch appends to its own.
inline std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace braid
