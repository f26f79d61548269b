// Deferring an error until all ranks can agree on it.
#pragma once

#include <exception>

namespace braid {

/// Records the first error and defers it, so that a rank whose own work has failed can still take part in the
/// remaining collectives.
class FirstError {
 public:
  /// Runs `work`, unless something has failed already.
  template <class Work>
  void attempt(const Work& work) {
    try {
      if (!error_) {
        work();
      }
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
  }

  bool has_error() const { return error_ != nullptr; }

  void rethrow() const {
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

 private:
  std::exception_ptr error_;
};

}  // namespace braid
