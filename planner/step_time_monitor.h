#pragma once

#include <deque>
#include <optional>

namespace braid {

/// Follows the times of a job's steps, and says when its plan is due another look. It reads no clock, so
/// ranks that give it the same times get the same advice.
class StepTimeMonitor {
 public:
  enum class Advice {
    carry_on,
    go_back,     ///< The first steps on a plan are slower than those of the plan before.
    look_again,  ///< Steps are lastingly slower than they were or should be, or a straggler may have
                 ///< recovered.
  };

  struct Start {
    std::optional<double> seconds_to_beat;    ///< A step of the plan before, if the job may go back to it.
    std::optional<double> predicted_seconds;  ///< Set if that is yet to be checked.
    bool spares_a_straggler = false;
    double look_seconds = 0;  ///< What it costs to look again.
  };

  /// Starts on a plan, or afresh on the same one.
  void restart(const Start& start);
  /// Makes each further look need twice the evidence, so that a rank that comes and goes cannot cause
  /// flapping.
  void grow_patient() { patience_ *= 2; }

  Advice observe(double step_seconds);

  /// Whether the prediction, if there was one, has been checked.
  bool is_checked() const { return !start_.predicted_seconds || usual_seconds_; }
  /// The median of the latest steps.
  double recent_seconds() const;

 private:
  bool has_evidence(double steps, double seconds) const;

  Start start_;
  double patience_ = 1;
  bool is_warm_ = false;
  std::optional<double> usual_seconds_;
  std::deque<double> recent_;
  double recent_total_ = 0;
  double since_start_ = 0;
};

}  // namespace braid
