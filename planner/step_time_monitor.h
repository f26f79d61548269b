// Detects stragglers, and a profile that no longer holds, from the times of steps.
#pragma once

#include <deque>
#include <optional>

namespace braid::planner {

/// Follows the speed of a job's steps, whatever their plans, and says when to measure again. It reads no
/// clock.
class StepTimeMonitor {
 public:
  enum class Advice {
    none,
    slower,   ///< Steps are lastingly slower than they were or should be.
    faster,   ///< They are lastingly faster than when the profile was made, so something disturbed that.
    confirm,  ///< Enough time has passed to see whether what was measured lasts.
    recheck,  ///< A straggler may have recovered.
  };

  struct Start {
    bool is_profile_new = false;  ///< The first steps should then take what it predicts.
    bool needs_confirming = false;
    bool has_straggler = false;
    double check_seconds = 0;  ///< What timing the ranks costs.
  };

  void restart(const Start& start);
  /// Doubles the evidence that advice needs, so that an intermittent straggler cannot cause flapping.
  void back_off() { backoff_ *= 2; }

  /// `slowdown` is the step's time over what it took when the profile was made.
  Advice observe(double step_seconds, double slowdown);

  /// The median of the latest steps' slowdowns.
  double recent_slowdown() const;

 private:
  struct Step {
    double seconds = 0;
    double slowdown = 1;
  };

  bool window_covers(double steps, double seconds) const;
  bool are_nearly_all(double lowest, double highest) const;

  Start start_;
  double backoff_ = 1;
  std::optional<double> usual_slowdown_;
  std::deque<Step> recent_;
  double recent_total_ = 0;
  double seconds_since_start_ = 0;
  int steps_since_start_ = 0;
};

}  // namespace braid::planner
