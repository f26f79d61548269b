#include "planner/cost/contention.h"

#include <algorithm>

namespace braid::planner {

void ContentionClock::start(int task, double seconds, const Load& load) {
  if (load.empty()) {
    alone_.emplace(now_ + seconds, task);
    return;
  }
  update_progress();
  shared_.push_back({.task = task, .load = &load, .left = seconds, .speed = 0});
  for (const auto& [resource, share] : load) {
    demand_[resource] += share;
  }
}

std::optional<int> ContentionClock::finish_next() {
  if (!first_shared_) {
    update_speeds();
  }
  if (first_shared_ && (alone_.empty() || first_shared_->first < alone_.top().first)) {
    const auto [end, index] = *first_shared_;
    now_ = end;
    update_progress();
    const Shared ended = shared_[index];
    shared_.erase(shared_.begin() + index);
    for (const auto& [resource, share] : *ended.load) {
      demand_[resource] -= share;
    }
    return ended.task;
  }
  if (alone_.empty()) {
    return std::nullopt;
  }
  const auto [end, task] = alone_.top();
  alone_.pop();
  now_ = end;
  return task;
}

void ContentionClock::update_progress() {
  for (Shared& task : shared_) {
    task.left = std::max(0.0, task.left - task.speed * (now_ - updated_at_));
  }
  updated_at_ = now_;
  first_shared_.reset();
}

void ContentionClock::update_speeds() {
  for (int index = 0; index < std::ssize(shared_); ++index) {
    Shared& task = shared_[index];
    double oversubscription = 1;
    for (const Demand& demand : *task.load) {
      oversubscription = std::max(oversubscription, demand_[demand.resource]);
    }
    task.speed = 1 / oversubscription;
    const double end = updated_at_ + task.left * oversubscription;
    if (!first_shared_ || end < first_shared_->first) {
      first_shared_ = {end, index};
    }
  }
}

}  // namespace braid::planner
