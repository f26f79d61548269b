#include "planner/step_time_monitor.h"

#include <algorithm>
#include <utility>

#include "support/statistics.h"

namespace braid::planner {
namespace {

// A plan's usual step time is the median of its first steps, once they cover both of these.
constexpr double baseline_steps = 5;
constexpr double baseline_seconds = 0.5;

// A slowdown must last for a window that covers both of these, and affect four fifths of its steps.
constexpr double window_steps = 7;
constexpr double window_seconds = 1.5;
constexpr int64_t least_slow_fifths = 4;

constexpr double rollback_slowdown = 1.05;     // Against the previous plan.
constexpr double replan_slowdown = 1.25;       // Against the prediction or the usual time.
constexpr double replan_time_fraction = 0.02;  // The most that checks for a straggler's recovery may take.

}  // namespace

void StepTimeMonitor::restart(const Start& start) {
  const double backoff = backoff_;
  *this = {};
  start_ = start;
  backoff_ = backoff;
}

bool StepTimeMonitor::window_covers(double steps, double seconds) const {
  return static_cast<double>(recent_.size()) >= steps && recent_total_ >= seconds;
}

double StepTimeMonitor::recent_seconds() const { return median({recent_.begin(), recent_.end()}); }

StepTimeMonitor::Advice StepTimeMonitor::observe(double step_seconds) {
  // A plan's first step also prepares its kernels and touches its memory.
  if (!std::exchange(is_warm_, true)) {
    return Advice::keep_plan;
  }
  recent_.push_back(step_seconds);
  recent_total_ += step_seconds;
  since_start_ += step_seconds;
  if (!baseline_seconds_) {
    if (!window_covers(baseline_steps, baseline_seconds)) {
      return Advice::keep_plan;
    }
    baseline_seconds_ = recent_seconds();
    const auto before = start_.seconds_to_beat;
    if (before && *baseline_seconds_ > rollback_slowdown * *before) {
      return Advice::roll_back;
    }
    if (!start_.predicted_seconds) {
      return Advice::keep_plan;
    }
    return *baseline_seconds_ > replan_slowdown * *start_.predicted_seconds ? Advice::replan
                                                                            : Advice::keep_plan;
  }

  const double steps = backoff_ * window_steps;
  const double seconds = backoff_ * window_seconds;
  while (window_covers(steps + 1, seconds + recent_.front())) {
    recent_total_ -= recent_.front();
    recent_.pop_front();
  }
  if (!window_covers(steps, seconds)) {
    return Advice::keep_plan;
  }
  // Nearly all the latest steps must be slow: a pause or a burst is not a straggler.
  const auto slow = std::ranges::count_if(
      recent_, [&](double step) { return step > replan_slowdown * *baseline_seconds_; });
  if (5 * slow >= least_slow_fifths * std::ssize(recent_)) {
    return Advice::replan;
  }
  // A straggler that recovers only waits longer for the others, which no step's time shows.
  const bool replan_is_cheap = start_.replan_seconds * backoff_ < replan_time_fraction * since_start_;
  return start_.has_straggler && replan_is_cheap ? Advice::replan : Advice::keep_plan;
}

}  // namespace braid::planner
