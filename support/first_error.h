#pragma once

#include <exception>

namespace braid {

/// For a rank that must keep its part in a series of transfers although its own work has failed.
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

  void rethrow() const {
    if (error_) {
      std::rethrow_exception(error_);
    }
  }

 private:
  std::exception_ptr error_;
};

}  // namespace braid
