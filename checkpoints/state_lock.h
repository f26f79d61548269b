#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>

namespace braid {

/// Lets another thread keep the training thread from changing the state, and so read it in the middle of a
/// step.
///
/// Each change is made with a `Guard`, and all ranks take the same passes in the same order. So ranks that
/// have ended equally many hold the same step.
class StateLock {
 public:
  class Guard {
   public:
    /// Waits while the gate is barred. A null gate never is.
    explicit Guard(StateLock* state_lock);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    /// An exception closes the gate, as the change may be half made.
    ~Guard();

   private:
    StateLock* state_lock_;
    int exceptions_ = std::uncaught_exceptions();
  };

  /// Lets no more passes begin, and returns how many have.
  int64_t bar();
  /// Lets passes through until `count` have ended, and returns then. False if the gate has closed.
  bool admit(int64_t count);
  void unbar();

  /// Says that the state is no longer to be read.
  void close();

 private:
  template <class Change>
  void announce(const Change& change);

  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t begun_ = 0;
  int64_t ended_ = 0;
  int64_t limit_ = INT64_MAX;
  bool is_closed_ = false;
};

}  // namespace braid
