#include "checkpoints/state_lock.h"

namespace braid {

template <class Change>
void Gate::announce(const Change& change) {
  const std::scoped_lock lock(mutex_);
  change();
  changed_.notify_all();
}

Gate::Pass::Pass(Gate* gate) : gate_(gate) {
  if (gate == nullptr) return;
  std::unique_lock lock(gate->mutex_);
  gate->changed_.wait(lock, [&] { return gate->begun_ < gate->limit_; });
  ++gate->begun_;
}

Gate::Pass::~Pass() {
  if (gate_ == nullptr) return;
  if (std::uncaught_exceptions() > exceptions_) gate_->close();
  gate_->announce([&] { ++gate_->ended_; });
}

int64_t Gate::bar() {
  const std::scoped_lock lock(mutex_);
  return limit_ = begun_;
}

bool Gate::admit(int64_t count) {
  announce([&] { limit_ = count; });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return ended_ == count || is_closed_; });
  return !is_closed_;
}

void Gate::unbar() {
  announce([&] { limit_ = INT64_MAX; });
}

void Gate::close() {
  announce([&] { is_closed_ = true; });
}

}  // namespace braid
