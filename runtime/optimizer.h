// What the job's optimizer and schedule come to at one step. The kernels do the arithmetic.
#pragma once

#include "kernels/arithmetic.h"
#include "parallel/state.h"
#include "runtime/config/job.h"

namespace braid {

/// The names of the state's fields: the weights, then the moments that this optimizer keeps.
std::vector<std::string> field_names(const OptimizerConfig& optimizer);

inline int moment_count(const OptimizerConfig& optimizer) {
  return static_cast<int>(field_names(optimizer).size()) - 1;
}

/// The rate for `step`, counted from 1, of a job of `steps` steps.
double learning_rate(double peak, const ScheduleConfig& schedule, int64_t step, int64_t steps);

/// The factor that brings a gradient of this norm within `clip`, as PyTorch's clip_grad_norm_ does.
double clip_factor(double norm, double clip);

/// The scale after a step: halved by an overflow, and doubled by `window` steps in a row without one.
LossScale next_loss_scale(LossScale scale, bool overflowed, int64_t window);

struct Update {
  double lr = 0;
  double gradient_scale = 1;
  int64_t number = 1;  ///< Counted from 1, for Adam's bias correction.
};

UpdateRule<double> update_rule(const OptimizerConfig& optimizer, const Update& update, bool decays);

}  // namespace braid
