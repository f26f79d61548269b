#include "checkpoints/state_lock.h"

namespace braid::checkpoints {

template <class Change>
void StateLock::announce(const Change& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

StateLock::Guard::Guard(StateLock& lock) : lock_(lock) {
  std::unique_lock held(lock.mutex_);
  lock.changed_.wait(held, [&] { return lock.begun_ < lock.limit_; });
  ++lock.begun_;
}

StateLock::Guard::~Guard() {
  if (std::uncaught_exceptions() > exceptions_) {
    lock_.close();
  }
  lock_.announce([&] { ++lock_.ended_; });
}

int64_t StateLock::block() {
  const std::scoped_lock lock(mutex_);
  return limit_ = begun_;
}

bool StateLock::allow_until(int64_t count) {
  announce([&] { limit_ = count; });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ == count || is_closed_; });
  return !is_closed_;
}

void StateLock::unblock() {
  announce([&] { limit_ = INT64_MAX; });
}

void StateLock::close() {
  announce([&] { is_closed_ = true; });
}

}  // namespace braid::checkpoints
