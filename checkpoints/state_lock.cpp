#include "checkpoints/state_lock.h"

namespace braid {

template <class Change>
void StateLock::announce(const Change& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

StateLock::Guard::Guard(StateLock* state_lock) : state_lock_(state_lock) {
  if (state_lock == nullptr) {
    return;
  }
  std::unique_lock lock(state_lock->mutex_);
  state_lock->changed_.wait(lock, [&] { return state_lock->begun_ < state_lock->limit_; });
  ++state_lock->begun_;
}

StateLock::Guard::~Guard() {
  if (state_lock_ == nullptr) {
    return;
  }
  if (std::uncaught_exceptions() > exceptions_) {
    state_lock_->close();
  }
  state_lock_->announce([&] { ++state_lock_->ended_; });
}

int64_t StateLock::bar() {
  const std::scoped_lock lock(mutex_);
  return limit_ = begun_;
}

bool StateLock::admit(int64_t count) {
  announce([&] { limit_ = count; });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ == count || is_closed_; });
  return !is_closed_;
}

void StateLock::unbar() {
  announce([&] { limit_ = INT64_MAX; });
}

void StateLock::close() {
  announce([&] { is_closed_ = true; });
}

}  // namespace braid
