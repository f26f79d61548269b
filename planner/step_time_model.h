// What a run's real steps have shown about the errors of the cost model.
#pragma once

#include <string>
#include <vector>

#include "planner/search/candidate.h"

namespace braid::planner {

/// A Kalman filter on the logarithm of a step's measured time over its simulated one.
///
/// That error is a sum of terms. The *level* is the machines' present speed, which drifts and is common to
/// all plans. The others are constant, and each is shared by the plans that have some feature: time spent
/// waiting on an axis, a shape of block, the degrees. So one plan's steps also correct its relatives, and
/// steps that are far apart say little about which plan is faster.
class StepTimeModel {
 public:
  /// Steps are taken this many at a time, as their median, so that one slow step changes nothing.
  static constexpr int steps_per_observation = 3;

  /// Each term's name and mean, and their covariance. The level is the first.
  struct State {
    std::vector<std::string> names;
    std::vector<double> means;
    std::vector<std::vector<double>> covariance;
    double step_variance = 0;  ///< Of the difference between two steps in a row.
  };

  StepTimeModel();
  explicit StepTimeModel(State state) : state_(std::move(state)) {}
  const State& state() const { return state_; }

  /// Starts from a profile that has just been made to predict the running plan's real step.
  void anchor(const Candidate& running);
  void observe(const Candidate& running, double seconds);
  /// The plan has changed, or the time of `steps` steps has passed unobserved.
  void interrupt(double steps);

  /// The machines' present step time, over that at the anchor.
  double level() const;
  /// What that is likely to be from now on. A machine that drifts tends to return to its recent mean.
  double lasting_level() const;
  /// What a plan's simulated time must be multiplied by, apart from the level.
  double correction(const Candidate& candidate) const;
  double seconds(const Candidate& candidate) const {
    return candidate.seconds() * correction(candidate) * level();
  }
  double lasting_seconds(const Candidate& candidate) const {
    return candidate.seconds() * correction(candidate) * lasting_level();
  }
  /// The standard deviation of the logarithm of the ratio of two plans' times.
  double deviation(const Candidate& a, const Candidate& b) const;

  /// Only what also holds for other nodes or links: the terms of waits and of shapes.
  StepTimeModel generalized() const;

 private:
  struct Term;
  static std::vector<Term> terms_of(const Candidate& candidate);
  size_t index_of(const std::string& name) const;
  void update(const Candidate& running, double error);

  State state_;
  std::vector<double> errors_;  // Of the steps that are not yet an observation.
  int differences_ = 0;         // How many `step_variance` is the mean of.
  double mean_level_ = 0;       // A moving mean of its logarithm.
  bool follows_interruption_ = true;
};

}  // namespace braid::planner
