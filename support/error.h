// The project's exceptions, and the exit status that each causes.
#pragma once

#include <fmt/format.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

namespace braid {

enum class ExitStatus { done = 0, failed = 1, bad_input = 2, no_plan_fits = 3 };

/// An error for the user to read. It gives the subject, the value found, the rule and the fix.
class Error : public std::runtime_error {
 public:
  Error(ExitStatus status, const std::string& message) : std::runtime_error(message), status_(status) {}
  ExitStatus status() const { return status_; }

 private:
  ExitStatus status_;
};

/// An error that every rank throws at the same point, so that one reports it and all exit cleanly.
class AgreedError : public Error {
 public:
  using Error::Error;
};

/// Another rank has failed. That rank, or the launcher, reports the cause.
class PeerFailure : public Error {
 public:
  explicit PeerFailure(const std::string& message) : Error(ExitStatus::failed, message) {}
};

/// An allocator has refused. A GPU's throws `c10::OutOfMemoryError` instead.
class OutOfMemory : public Error {
 public:
  explicit OutOfMemory(const std::string& message) : Error(ExitStatus::failed, message) {}
};

template <class... Args>
Error bad_input(fmt::format_string<Args...> format, Args&&... args) {
  return {ExitStatus::bad_input, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error failure(fmt::format_string<Args...> format, Args&&... args) {
  return {ExitStatus::failed, fmt::format(format, std::forward<Args>(args)...)};
}

/// The status that a process should exit with after `error`.
inline ExitStatus status_of(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  return known != nullptr ? known->status() : ExitStatus::failed;
}

}  // namespace braid
