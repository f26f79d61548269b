// The learning-rate schedule (warm-up and decay), Adam's scheduled first beta, and a job's length in steps.
#pragma once

#include "config/training_config.h"
#include "parallel/progress.h"

namespace braid {

struct StepHyperparameters {
  double lr = 0;
  double beta1 = 0;
};

/// The length of a job whose data has `samples` samples, and that has come as far as `progress`.
int64_t step_count(const TrainConfig& train, int64_t samples, const Progress& progress);

/// The rate for `step`, counted from 1, of a job of `steps` steps.
double learning_rate(double peak, const ScheduleConfig& schedule, int64_t step, int64_t steps);

/// For the step that follows `progress`.
StepHyperparameters next_hyperparameters(const OptimizerConfig& optimizer, const ScheduleConfig& schedule,
                                         const Progress& progress, int64_t steps);

}  // namespace braid
