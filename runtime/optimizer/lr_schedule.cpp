#include "runtime/optimizer/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace braid::runtime {
namespace {

struct Point {
  double floor = 0;   // The rate at the foot of this part of the curve.
  double height = 1;  // From 0 there to 1 at the peak.
  double steps_past_end = 0;
};

double fraction_done(int64_t done, int64_t length, int64_t stairs) {
  if (stairs == 0) {
    return static_cast<double>(done) / static_cast<double>(length);
  }
  const int64_t climbed = done * stairs / length;
  return static_cast<double>(climbed) / static_cast<double>(stairs);
}

Point point_at(const config::ScheduleConfig& schedule, int64_t step, int64_t steps) {
  const int64_t at = std::max<int64_t>(0, step - schedule.delay_steps);
  const int64_t warmup =
      schedule.warmup_ratio
          ? static_cast<int64_t>(std::ceil(*schedule.warmup_ratio * static_cast<double>(steps)))
          : schedule.warmup_steps;
  if (at < warmup) {
    return {schedule.start_lr, schedule.warmup_shape == config::WarmupShape::linear
                                   ? fraction_done(at, warmup, schedule.stairs[0])
                                   : std::log1p(at) / std::log(std::max<int64_t>(2, warmup))};
  }
  const int64_t start = schedule.decay_start.value_or(warmup);
  if (schedule.type == config::ScheduleType::constant || at <= start) {
    return {};
  }
  const int64_t end = std::max(start + 1, schedule.decay_steps.value_or(steps));
  if (at >= end) {
    return {schedule.min_lr, 0, static_cast<double>(at - end)};
  }
  const double left = fraction_done(end - at, end - start, schedule.stairs[1]);
  return {schedule.min_lr,
          schedule.type == config::ScheduleType::linear ? left : (1 - std::cos(std::numbers::pi * left)) / 2};
}

}  // namespace

double learning_rate(double peak, const config::ScheduleConfig& schedule, int64_t step, int64_t steps) {
  if (step == 1 && schedule.first_lr) {
    return *schedule.first_lr;
  }
  const Point point = point_at(schedule, step, steps);
  return (point.floor + (peak - point.floor) * point.height) /
         (1 + schedule.tail_rate * point.steps_past_end);
}

StepHyperparameters next_hyperparameters(const config::OptimizerConfig& optimizer,
                                         const config::ScheduleConfig& schedule,
                                         const parallel::Progress& progress, int64_t steps) {
  const int64_t step = 1 + (schedule.counts_updates ? progress.updates : progress.step);
  StepHyperparameters hyperparameters{learning_rate(optimizer.lr, schedule, step, steps), optimizer.betas[0]};
  if (!schedule.beta1 || step == 1) {
    return hyperparameters;
  }
  constexpr double highest_beta = 1 - 1e-6;  // At 1, the bias correction would divide by zero.
  const Point point = point_at(schedule, step, steps);
  const auto [at_floor, at_peak] = *schedule.beta1;
  hyperparameters.beta1 = std::min(highest_beta, std::lerp(at_floor, at_peak, point.height) *
                                                     (1 + schedule.beta1_tail_rate * point.steps_past_end));
  return hyperparameters;
}

}  // namespace braid::runtime
