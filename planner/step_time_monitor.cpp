#include "planner/step_time_monitor.h"

#include <algorithm>
#include <limits>

#include "support/statistics.h"

namespace braid::planner {
namespace {

// The usual slowdown is the median of the first steps, once they cover both of these.
constexpr double baseline_steps = 5;
constexpr double baseline_seconds = 0.5;

// A change must last for a window that covers both of these, and affect four fifths of its steps.
constexpr double window_steps = 7;
constexpr double window_seconds = 1.5;
constexpr int64_t least_changed_fifths = 4;

constexpr double least_slowdown = 1.25;  // Against the prediction or the usual time.
constexpr double least_speedup = 1.2;

// A measurement is confirmed after this many steps, if they also cover a window.
constexpr int confirming_steps = 12;

constexpr double check_time_fraction = 0.02;  // The most that checks for a straggler's recovery may take.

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

// A pause or a burst is no lasting change.
bool StepTimeMonitor::are_nearly_all(double lowest, double highest) const {
  const auto changed = std::ranges::count_if(
      recent_, [&](const Step& step) { return lowest < step.slowdown && step.slowdown < highest; });
  return 5 * changed >= least_changed_fifths * std::ssize(recent_);
}

double StepTimeMonitor::recent_slowdown() const {
  std::vector<double> slowdowns(recent_.size());
  std::ranges::transform(recent_, slowdowns.begin(), &Step::slowdown);
  return median(slowdowns);
}

StepTimeMonitor::Advice StepTimeMonitor::observe(double step_seconds, double slowdown) {
  recent_.push_back({step_seconds, slowdown});
  recent_total_ += step_seconds;
  seconds_since_start_ += step_seconds;
  steps_since_start_ = std::min(steps_since_start_ + 1, confirming_steps);
  if (!usual_slowdown_) {
    if (!window_covers(baseline_steps, baseline_seconds)) {
      return Advice::none;
    }
    usual_slowdown_ = recent_slowdown();
    return start_.is_profile_new && usual_slowdown_ > least_slowdown ? Advice::slower : Advice::none;
  }

  const double steps = backoff_ * window_steps;
  const double seconds = backoff_ * window_seconds;
  while (window_covers(steps + 1, seconds + recent_.front().seconds)) {
    recent_total_ -= recent_.front().seconds;
    recent_.pop_front();
  }
  if (!window_covers(steps, seconds)) {
    return Advice::none;
  }
  if (start_.needs_confirming && steps_since_start_ == confirming_steps) {
    return Advice::confirm;
  }
  if (are_nearly_all(least_slowdown * *usual_slowdown_, std::numeric_limits<double>::infinity())) {
    return Advice::slower;
  }
  if (are_nearly_all(0, 1 / least_speedup)) {
    return Advice::faster;
  }
  // A straggler that recovers only waits longer for the others, which no step's time shows.
  const bool is_check_cheap = start_.check_seconds * backoff_ < check_time_fraction * seconds_since_start_;
  return start_.has_straggler && is_check_cheap ? Advice::recheck : Advice::none;
}

}  // namespace braid::planner
