#include "planner/step_time_monitor.h"

#include <algorithm>
#include <utility>

#include "support/statistics.h"

namespace braid {
namespace {

constexpr double steps_to_judge = 5;
constexpr double seconds_to_judge = 0.5;
constexpr double steps_to_last = 7;
constexpr double seconds_to_last = 1.5;

constexpr double slower_than_before = 1.05;
constexpr double slower_than_usual = 1.25;
constexpr double part_spent_looking = 0.02;

}  // namespace

void StepTimeMonitor::restart(const Start& start) {
  const double patience = patience_;
  *this = {};
  start_ = start;
  patience_ = patience;
}

bool StepTimeMonitor::has_evidence(double steps, double seconds) const {
  return static_cast<double>(recent_.size()) >= steps && recent_total_ >= seconds;
}

double StepTimeMonitor::recent_seconds() const { return median({recent_.begin(), recent_.end()}); }

StepTimeMonitor::Advice StepTimeMonitor::observe(double step_seconds) {
  // A plan's first step also prepares its kernels and touches its memory.
  if (!std::exchange(is_warm_, true)) {
    return Advice::carry_on;
  }
  recent_.push_back(step_seconds);
  recent_total_ += step_seconds;
  since_start_ += step_seconds;
  if (!usual_seconds_) {
    if (!has_evidence(steps_to_judge, seconds_to_judge)) {
      return Advice::carry_on;
    }
    usual_seconds_ = recent_seconds();
    const auto before = start_.seconds_to_beat;
    if (before && *usual_seconds_ > slower_than_before * *before) {
      return Advice::go_back;
    }
    if (!start_.predicted_seconds) {
      return Advice::carry_on;
    }
    return *usual_seconds_ > slower_than_usual * *start_.predicted_seconds ? Advice::look_again
                                                                           : Advice::carry_on;
  }

  const double steps = patience_ * steps_to_last;
  const double seconds = patience_ * seconds_to_last;
  while (has_evidence(steps + 1, seconds + recent_.front())) {
    recent_total_ -= recent_.front();
    recent_.pop_front();
  }
  if (!has_evidence(steps, seconds)) {
    return Advice::carry_on;
  }
  // Nearly all the latest steps must be slow: a pause or a burst is not a straggler.
  const auto slow =
      std::ranges::count_if(recent_, [&](double step) { return step > slower_than_usual * *usual_seconds_; });
  if (5 * slow >= 4 * std::ssize(recent_)) {
    return Advice::look_again;
  }
  // A straggler that recovers only waits longer for the others, which no step's time shows.
  const bool look_is_cheap = start_.look_seconds * patience_ < part_spent_looking * since_start_;
  return start_.spares_a_straggler && look_is_cheap ? Advice::look_again : Advice::carry_on;
}

}  // namespace braid
