// The learning-rate schedule (warm-up and decay), and Adam's scheduled first beta.
#pragma once

#include "config/schema/training_config.h"
#include "parallel/progress.h"

namespace braid::runtime {

struct StepHyperparameters {
  double lr = 0;
  double beta1 = 0;
};

/// The rate for `step`, counted from 1, of a job of `steps` steps.
double learning_rate(double peak, const config::ScheduleConfig& schedule, int64_t step, int64_t steps);

/// For the step that follows `progress`.
StepHyperparameters next_hyperparameters(const config::OptimizerConfig& optimizer,
                                         const config::ScheduleConfig& schedule,
                                         const parallel::Progress& progress, int64_t steps);

}  // namespace braid::runtime
