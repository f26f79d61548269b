#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>

namespace braid::checkpoints {

/// Lets the preemption thread keep the training thread from changing the state, so that it can save in the
/// middle of a step.
///
/// Each change is made under a `Guard`, and all ranks make the same changes in the same order. So ranks that
/// have finished equally many hold the same step.
class StateLock {
 public:
  class Guard {
   public:
    /// Waits while the lock is blocked.
    explicit Guard(StateLock& lock);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    /// An exception closes the lock, as the change may be half made.
    ~Guard();

   private:
    StateLock& lock_;
    int exceptions_ = std::uncaught_exceptions();
  };

  /// Lets no more changes begin, and returns how many have.
  int64_t block();
  /// Allows changes until `count` have finished, and returns then. False if the lock has closed.
  bool allow_until(int64_t count);
  void unblock();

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

/// A value that the training thread may always read, but can change only under a `StateLock`.
template <class Value>
class Guarded {
 public:
  const Value* operator->() const { return &value_; }

  /// Calls `function(Value&)` under the lock, and returns its result. All ranks must do so in the same order.
  template <class Function>
  auto modify(const Function& function) {
    const StateLock::Guard guard(lock_);
    return function(value_);
  }

  StateLock& lock() { return lock_; }

 private:
  StateLock lock_;
  Value value_;
};

}  // namespace braid::checkpoints
