#include "planner/step_time_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "support/statistics.h"

namespace braid::planner {
namespace {

// Each term's standard deviation before any step has run.
constexpr double level_deviation = 0.2;
constexpr double part_deviation = 0.3;  // Of the part of a step that it stands for.
constexpr double shape_deviation = 0.05;
constexpr double degrees_deviation = 0.06;
constexpr double zero_deviation = 0.015;
constexpr double cuts_deviation = 0.025;
constexpr double plan_deviation = 0.02;

// Of the difference between two steps in a row: a guess that counts as a few of them, and a floor. Older
// differences fade once there are many.
constexpr double first_step_deviation = 0.04;
constexpr double least_step_deviation = 0.003;
constexpr int first_guess_weight = 3;
constexpr int most_differences = 40;

// As parts of the variance of that difference: the noise of a median of three steps, and a step's drift.
constexpr double noise_part = 0.21;
constexpr double drift_part = 0.07;

// Of each observation, in the moving mean of the level.
constexpr double mean_level_weight = 0.15;

// An error of more than this number of standard deviations is a jump, and not noise.
constexpr double outlier_deviations = 3;

// Terms of these kinds say something about the software, and others about one set of nodes.
constexpr const char* part_prefix = "time in ";
constexpr const char* shape_prefix = "shape ";

double squared(double value) { return value * value; }

}  // namespace

struct StepTimeModel::Term {
  std::string name;
  double deviation = 0;
  double weight = 1;
};

// The plan's own term is the last.
std::vector<StepTimeModel::Term> StepTimeModel::terms_of(const Candidate& candidate) {
  const parallel::Plan& plan = candidate.plan;
  std::vector<Term> terms;
  for (size_t part = TimeUse::compute + 1; part < TimeUse::names.size(); ++part) {
    terms.push_back({std::string(part_prefix) + TimeUse::names[part], part_deviation,
                     candidate.time.parts[part] / candidate.seconds()});
  }
  std::string degrees =
      fmt::format("{} x {}{} x {}", plan.data, plan.tensor, plan.stage_tensor, plan.pipeline);
  if (plan.context > 1 || plan.expert > 1) {
    degrees += fmt::format(", context {}, expert {}", plan.context, plan.expert);
  }
  terms.push_back({fmt::format("{}{} / {}", shape_prefix, plan.micro_batch, plan.tensor), shape_deviation});
  terms.push_back({degrees, degrees_deviation});
  terms.push_back({fmt::format("{}, ZeRO-{}", degrees, plan.effective_zero()), zero_deviation});
  if (plan.pipeline > 1) {
    terms.push_back({fmt::format("{}, cut {}", degrees, plan.stage_blocks), cuts_deviation});
  }
  terms.push_back({to_string(plan), plan_deviation});
  return terms;
}

StepTimeModel::StepTimeModel()
    : state_{.names = {"level"},
             .means = {0},
             .covariance = {{squared(level_deviation)}},
             .step_variance = squared(first_step_deviation)} {}

size_t StepTimeModel::index_of(const std::string& name) const {
  return std::ranges::find(state_.names, name) - state_.names.begin();
}

double StepTimeModel::level() const { return std::exp(state_.means.front()); }

double StepTimeModel::lasting_level() const {
  return std::exp(std::midpoint(state_.means.front(), mean_level_));
}

double StepTimeModel::correction(const Candidate& candidate) const {
  double sum = 0;
  for (const Term& term : terms_of(candidate)) {
    const size_t index = index_of(term.name);
    sum += index < state_.means.size() ? term.weight * state_.means[index] : 0;
  }
  return std::exp(sum);
}

double StepTimeModel::deviation(const Candidate& a, const Candidate& b) const {
  std::map<std::string, Term> differences;
  for (const auto& [candidate, sign] : {std::pair(&a, 1.0), std::pair(&b, -1.0)}) {
    for (const Term& term : terms_of(*candidate)) {
      differences.try_emplace(term.name, Term{term.name, term.deviation, 0}).first->second.weight +=
          sign * term.weight;
    }
  }
  double variance = 0;
  std::vector<std::pair<size_t, double>> known;
  for (const auto& [name, term] : differences) {
    if (const size_t index = index_of(name); index < state_.names.size()) {
      known.emplace_back(index, term.weight);
    } else {
      variance += squared(term.weight * term.deviation);
    }
  }
  for (const auto& [row, row_weight] : known) {
    for (const auto& [column, column_weight] : known) {
      variance += row_weight * column_weight * state_.covariance[row][column];
    }
  }
  return std::sqrt(std::max(0.0, variance));
}

void StepTimeModel::anchor(const Candidate& running) {
  for (size_t index = 0; index < state_.names.size(); ++index) {
    state_.covariance[index][0] = state_.covariance[0][index] = 0;
  }
  state_.means.front() = mean_level_ = 0;
  state_.covariance[0][0] = squared(level_deviation);
  update(running, std::log(correction(running)));
  interrupt(0);
}

void StepTimeModel::interrupt(double steps) {
  state_.covariance[0][0] +=
      drift_part * state_.step_variance * (steps + static_cast<double>(errors_.size()));
  errors_.clear();
  follows_interruption_ = true;
}

void StepTimeModel::observe(const Candidate& running, double seconds) {
  const double error = std::log(seconds / running.seconds());
  if (!errors_.empty()) {
    double& variance = state_.step_variance;
    differences_ = std::min(differences_ + 1, most_differences);
    const double square = std::min(squared(error - errors_.back()), squared(outlier_deviations) * variance);
    variance = std::max(squared(least_step_deviation),
                        std::lerp(variance, square, 1.0 / (first_guess_weight + differences_)));
  }
  errors_.push_back(error);
  if (std::ssize(errors_) == steps_per_observation) {
    state_.covariance[0][0] += drift_part * state_.step_variance * steps_per_observation;
    update(running, median(std::exchange(errors_, {})));
    mean_level_ = std::lerp(mean_level_, state_.means.front(), mean_level_weight);
    follows_interruption_ = false;
  }
}

void StepTimeModel::update(const Candidate& running, double error) {
  auto& [names, means, covariance, step_variance] = state_;
  std::vector<double> weights(names.size());
  weights.front() = 1;
  size_t own = 0;
  for (const Term& term : terms_of(running)) {
    own = index_of(term.name);
    if (own == names.size()) {
      names.push_back(term.name);
      means.push_back(0);
      weights.push_back(0);
      covariance.emplace_back();
      for (std::vector<double>& row : covariance) {
        row.resize(names.size());
      }
      covariance[own][own] = squared(term.deviation);
    }
    weights[own] = term.weight;
  }
  const auto weighted = [&](const std::vector<double>& values) {
    return std::inner_product(weights.begin(), weights.end(), values.begin(), 0.0);
  };
  std::vector<double> gains(names.size());
  const auto expected_variance = [&] {
    std::ranges::transform(covariance, gains.begin(), weighted);
    return weighted(gains) + noise_part * step_variance;
  };

  // A jump is the machines'. At a change of plan, a surprise of any size may be theirs, and a jump may as
  // well be the plan's. Going back will show which.
  const double surprise = error - weighted(means);
  const bool is_jump = squared(surprise) > squared(outlier_deviations) * expected_variance();
  covariance[0][0] += is_jump || follows_interruption_ ? squared(surprise) : 0;
  covariance[own][own] += is_jump && follows_interruption_ ? squared(surprise) : 0;
  const double variance = expected_variance();
  for (size_t row = 0; row < names.size(); ++row) {
    means[row] += gains[row] * surprise / variance;
    for (size_t column = 0; column < names.size(); ++column) {
      covariance[row][column] -= gains[row] * gains[column] / variance;
    }
  }
}

StepTimeModel StepTimeModel::generalized() const {
  std::vector<size_t> kept{0};
  for (size_t index = 1; index < state_.names.size(); ++index) {
    if (state_.names[index].starts_with(part_prefix) || state_.names[index].starts_with(shape_prefix)) {
      kept.push_back(index);
    }
  }
  State general{.step_variance = state_.step_variance};
  for (const size_t row : kept) {
    general.names.push_back(state_.names[row]);
    general.means.push_back(state_.means[row]);
    std::vector<double>& covariances = general.covariance.emplace_back();
    for (const size_t column : kept) {
      covariances.push_back(state_.covariance[row][column]);
    }
  }
  return StepTimeModel(std::move(general));
}

}  // namespace braid::planner
