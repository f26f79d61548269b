// Chooses among a running job's best plans, by their predictions and then by taking turns on real steps.
#pragma once

#include <map>

#include "planner/plan_policy.h"
#include "planner/step_time_model.h"

namespace braid::planner {

/// A *turn* is the steps between two choices. While some plan may well be faster than the one that seems the
/// fastest, they take turns, for as long as the time that this loses stays within a budget. It reads no
/// clock.
class PlanTrials {
 public:
  explicit PlanTrials(StepTimeModel model = {}) : model_(std::move(model)) {}

  const StepTimeModel& model() const { return model_; }

  /// Starts a comparison, by a profile that `model` corrects to the `running` plan's present step time.
  void enter(std::vector<Contender> contenders, const Candidate& running, StepTimeModel model);
  /// The plan does not fit. If it had won, the next turn finds another winner.
  void withdraw(const parallel::Plan& plan);

  /// The plan that seems the fastest, if it gains `least_gain` and repays the switch, and else the running
  /// one.
  ProposedPlan choose_fastest(const Planner& planner, int64_t steps_left, double least_gain);
  /// The next plan to try, or the winner. Nothing if there have been no trials, and the running plan stays.
  std::optional<ProposedPlan> choose_after_turn(const Planner& planner, int64_t steps_left);

  /// A decision has taken effect after a pause. Its first step does not count.
  void start_turn(const Decision& decision, double pause_seconds);

  struct Observation {
    /// The step's time over the running plan's when the profile was made. Not for a turn's first step.
    std::optional<double> slowdown;
    /// Once enough steps have followed a decision that is no trial, their median.
    std::optional<double> checked_seconds;
  };
  Observation observe(double step_seconds);

  /// Whether `choose_after_turn` is due.
  bool is_turn_over() const;
  /// Whether the budget has room for a pause, such as a new profile, and for as much again in trials.
  bool can_afford_pause(double seconds, int64_t steps_left) const {
    return can_afford(2 * seconds, steps_left);
  }
  void record_pause(double seconds) { spent_seconds_ += seconds; }

 private:
  bool can_afford(double seconds, int64_t steps_left) const;
  double score(const Contender& contender) const;
  const Contender& leader() const;
  const Contender* next_to_try(const Planner& planner, int64_t steps_left) const;
  bool is_usable(const Planner& planner, const parallel::Plan& plan) const;
  int measured_steps(const parallel::Plan& plan) const;
  std::vector<ShortlistEntry> shortlist() const;

  StepTimeModel model_;
  std::vector<Contender> contenders_;
  std::map<std::string, int> measured_steps_;  // By plan, in this comparison.
  Candidate running_;
  bool is_open_ = false;
  int trials_ = 0;
  double spent_seconds_ = 0;
  std::optional<double> switch_seconds_;  // What the last trials have lost to their switch and first step.

  // These are of the turn.
  bool is_trial_ = false;
  bool is_checked_ = true;
  std::optional<double> pause_seconds_;  // Until its first step.
  std::vector<double> steps_;
};

}  // namespace braid::planner
