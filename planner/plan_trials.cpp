#include "planner/plan_trials.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "support/statistics.h"

namespace braid::planner {
namespace {

// Trials may lose this part of the remaining time.
constexpr double budget_fraction = 0.02;

// They end once no plan is expected to improve a step by this part of it, or after this many turns.
constexpr double least_expected_gain = 0.003;
constexpr int most_trials = 60;

// After trials, a switch to the winner need only pay for itself. Without any, it must beat the noise.
constexpr double least_gain_without_trials = 0.04;

// A turn lasts for at least one observation and this long. A prediction is checked over more.
constexpr double least_trial_seconds = 0.2;
constexpr size_t least_checked_steps = 5;
constexpr double least_checked_seconds = 0.5;

constexpr size_t shortlist_length = 8;

// The mean of max(0, x), for a normal x.
double expected_gain(double mean, double deviation) {
  if (deviation == 0) {
    return std::max(0.0, mean);
  }
  const double z = mean / deviation / std::numbers::sqrt2;
  return mean * std::erfc(-z) / 2 +
         deviation * std::exp(-z * z) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
}

double total(const std::vector<double>& seconds) {
  return std::accumulate(seconds.begin(), seconds.end(), 0.0);
}

}  // namespace

void PlanTrials::enter(std::vector<Contender> contenders, const Candidate& running, StepTimeModel model) {
  contenders_ = std::move(contenders);
  running_ = running;
  model_ = std::move(model);
  model_.anchor(running);
  measured_steps_ = {{to_string(running.plan), 1}};
  is_open_ = true;
  trials_ = 0;
}

bool PlanTrials::can_afford(double seconds, int64_t steps_left) const {
  return spent_seconds_ + seconds <=
         budget_fraction * static_cast<double>(steps_left) * model_.seconds(leader().candidate);
}

void PlanTrials::withdraw(const parallel::Plan& plan) {
  std::erase_if(contenders_, [&](const Contender& each) { return each.candidate.plan == plan; });
  is_open_ = true;
}

double PlanTrials::score(const Contender& contender) const {
  return model_.seconds(contender.candidate) * contender.handicap;
}

const Contender& PlanTrials::leader() const {
  return *std::ranges::min_element(contenders_, {}, [&](const Contender& each) { return score(each); });
}

int PlanTrials::measured_steps(const parallel::Plan& plan) const {
  const auto found = measured_steps_.find(to_string(plan));
  return found != measured_steps_.end() ? found->second : 0;
}

// The process may have grown since the plan was found, and a trial also needs the way back.
bool PlanTrials::is_usable(const Planner& planner, const parallel::Plan& plan) const {
  return plan == running_.plan || (planner.price(plan).fits() && is_reachable(planner, running_.plan, plan) &&
                                   is_reachable(planner, plan, running_.plan));
}

std::vector<ShortlistEntry> PlanTrials::shortlist() const {
  std::vector<ShortlistEntry> entries;
  entries.reserve(contenders_.size());
  for (const Contender& contender : contenders_) {
    const Candidate& candidate = contender.candidate;
    entries.push_back({.plan = candidate.plan,
                       .seconds = model_.lasting_seconds(candidate),
                       .deviation = model_.deviation(candidate, leader().candidate),
                       .peak_bytes = candidate.memory.total(),
                       .measured_steps = measured_steps(candidate.plan)});
  }
  std::ranges::stable_sort(entries, {}, &ShortlistEntry::seconds);
  entries.resize(std::min(entries.size(), shortlist_length));
  return entries;
}

ProposedPlan PlanTrials::choose_fastest(const Planner& planner, int64_t steps_left, double least_gain) {
  while (!is_usable(planner, leader().candidate.plan)) {
    withdraw(parallel::Plan(leader().candidate.plan));
  }
  const Candidate& best = leader().candidate;
  const double now = model_.seconds(running_);
  const double gain =
      score(*std::ranges::find(contenders_, running_.plan, &Contender::plan)) - score(leader());
  if (gain > least_gain * now &&
      gain * static_cast<double>(steps_left) > switch_seconds(planner, running_.plan, best.plan)) {
    return {.plan = best.plan,
            .reason = {.cause = DecisionCause::predicted_faster, .speedup = now / model_.seconds(best)},
            .shortlist = shortlist()};
  }
  return {.plan = running_.plan,
          .reason = {.cause = best.plan != running_.plan ? DecisionCause::gain_too_small
                                                         : DecisionCause::already_fastest},
          .shortlist = shortlist()};
}

// The challenger is the plan with the greatest expected improvement on the leader. If it is the one running,
// the leader goes next, as only neighbouring turns compare well.
const Contender* PlanTrials::next_to_try(const Planner& planner, int64_t steps_left) const {
  const Contender& best = leader();
  const Contender* challenger = nullptr;
  double most = least_expected_gain;
  for (const Contender& contender : contenders_) {
    const double gain = expected_gain(std::log(score(best) / score(contender)),
                                      model_.deviation(contender.candidate, best.candidate));
    if (gain > most) {
      challenger = &contender;
      most = gain;
    }
  }
  if (challenger == nullptr || trials_ == most_trials) {
    return nullptr;
  }
  const Contender* next = challenger->plan() == running_.plan ? &best : challenger;
  const double step = model_.seconds(best.candidate);
  const double switching =
      switch_seconds_.value_or(step + switch_seconds(planner, running_.plan, next->plan()));
  const double turn = std::max(least_trial_seconds, (1 + StepTimeModel::steps_per_observation) * step);
  const double cost = 2 * switching + turn * std::max(0.0, model_.seconds(next->candidate) / step - 1);
  return can_afford(cost, steps_left) && most * step * static_cast<double>(steps_left) > cost ? next
                                                                                              : nullptr;
}

std::optional<ProposedPlan> PlanTrials::choose_after_turn(const Planner& planner, int64_t steps_left) {
  while (const Contender* next = next_to_try(planner, steps_left)) {
    const parallel::Plan plan = next->plan();
    if (is_usable(planner, plan)) {
      return ProposedPlan{.plan = plan, .reason = {.cause = DecisionCause::trial, .trials = ++trials_}};
    }
    withdraw(plan);
  }
  ProposedPlan choice = choose_fastest(planner, steps_left, trials_ > 0 ? 0 : least_gain_without_trials);
  is_open_ = measured_steps(choice.plan) == 0;
  if (trials_ > 0) {
    choice.reason = {.cause = DecisionCause::fastest_in_trials,
                     .trials = trials_,
                     .plans_tried = static_cast<int>(measured_steps_.size())};
    is_open_ = false;
  } else if (choice.plan == running_.plan) {
    return std::nullopt;
  } else if (!is_open_) {
    choice.reason = {.cause = DecisionCause::rolled_back, .step_seconds = median(steps_)};
  }
  return choice;
}

void PlanTrials::start_turn(const Decision& decision, double pause_seconds) {
  const auto known = std::ranges::find(contenders_, decision.choice.plan, &Contender::plan);
  running_ = known != contenders_.end() ? known->candidate
                                        : contenders_.emplace_back(Contender{decision.choice}).candidate;
  is_trial_ = decision.cause == DecisionCause::trial;
  is_checked_ = is_trial_;
  pause_seconds_ = pause_seconds;
  steps_.clear();
}

PlanTrials::Observation PlanTrials::observe(double step_seconds) {
  spent_seconds_ += is_trial_ ? step_seconds - model_.seconds(leader().candidate) : 0;
  if (const std::optional<double> pause = std::exchange(pause_seconds_, std::nullopt)) {
    const double usual = model_.seconds(running_);
    if (is_trial_) {
      const double switching = *pause + std::max(0.0, step_seconds - usual);
      switch_seconds_ = std::midpoint(switch_seconds_.value_or(switching), switching);
      spent_seconds_ += *pause;
    }
    model_.interrupt(1 + *pause / usual);
    return {};
  }

  Observation observation{.slowdown = step_seconds / running_.seconds() / model_.correction(running_)};
  model_.observe(running_, step_seconds);
  if (!is_open_ && is_checked_) {
    return observation;
  }
  ++measured_steps_[to_string(running_.plan)];
  steps_.push_back(step_seconds);
  if (!is_checked_ && steps_.size() >= least_checked_steps && total(steps_) >= least_checked_seconds) {
    is_checked_ = true;
    observation.checked_seconds = median(steps_);
  }
  return observation;
}

bool PlanTrials::is_turn_over() const {
  return is_open_ && is_checked_ && steps_.size() % StepTimeModel::steps_per_observation == 0 &&
         total(steps_) >= least_trial_seconds;
}

}  // namespace braid::planner
