// An exception's message, in a form that suits the user.
#pragma once

#include <c10/util/Exception.h>

#include <new>
#include <string>

namespace braid::parallel {

/// What the error says, without the stack that LibTorch appends to its own.
inline std::string message_of(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return "the system refused to give this process more memory; check its limits, as with `ulimit -v`";
  }
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

}  // namespace braid::parallel
