// Detects stragglers and wrong predictions from the times of steps.
#pragma once

#include <deque>
#include <optional>

namespace braid::planner {

/// Follows the times of a job's steps, and says when to replan. It reads no clock, so
/// ranks that give it the same times get the same advice.
class StepTimeMonitor {
 public:
  enum class Advice {
    keep_plan,
    roll_back,  ///< The first steps on a plan are slower than those of the plan before.
    replan,     ///< Steps are lastingly slower than they were or should be, or a straggler may have
                ///< recovered.
  };

  struct Start {
    std::optional<double> seconds_to_beat;    ///< A step of the plan before, if the job may go back to it.
    std::optional<double> predicted_seconds;  ///< Set if that is yet to be checked.
    bool has_straggler = false;
    double replan_seconds = 0;  ///< What replanning costs.
  };

  /// Starts on a plan, or afresh on the same one.
  void restart(const Start& start);
  /// Doubles the evidence that replanning needs, so that an intermittent straggler cannot cause
  /// flapping.
  void back_off() { backoff_ *= 2; }

  Advice observe(double step_seconds);

  /// Whether the prediction, if there was one, has been checked.
  bool is_checked() const { return !start_.predicted_seconds || baseline_seconds_; }
  /// The median of the latest steps.
  double recent_seconds() const;

 private:
  bool window_covers(double steps, double seconds) const;

  Start start_;
  double backoff_ = 1;
  bool is_warm_ = false;
  std::optional<double> baseline_seconds_;
  std::deque<double> recent_;
  double recent_total_ = 0;
  double since_start_ = 0;
};

}  // namespace braid::planner
