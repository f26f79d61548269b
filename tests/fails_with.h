// Apart from helpers.h, so that the tests that need no LibTorch can use it too.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "support/error.h"

namespace braid {

/// Whether `action` throws an error with this status, whose message has all of `words`.
inline testing::AssertionResult fails_with(ExitStatus status, std::initializer_list<std::string> words,
                                           const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    for (const std::string& word : words) {
      if (message.find(word) == std::string::npos) {
        return testing::AssertionFailure() << '"' << word << "\" is not in: " << message;
      }
    }
    if (error.status() != status) {
      return testing::AssertionFailure() << "wrong status for: " << message;
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace braid
