// AdamW, Adam, SGD and LAMB, gradient clipping and loss scaling, as the rule for one step. The kernels do the
// arithmetic.
#pragma once

#include "kernels/arithmetic.h"
#include "parallel/train_state.h"
#include "runtime/optimizer/lr_schedule.h"

namespace braid::runtime {

/// The names of the state's slots: the weights, then the moments that this optimizer keeps.
std::vector<std::string> slot_names(const config::OptimizerConfig& optimizer);

inline int moment_count(const config::OptimizerConfig& optimizer) {
  return static_cast<int>(slot_names(optimizer).size()) - 1;
}

/// The factor that brings a gradient of this norm within `clip`, as PyTorch's clip_grad_norm_ does.
double clip_factor(double norm, double clip);

/// The scale after a step: halved by an overflow, and doubled by `window` steps in a row without one. A
/// window of 0 fixes it.
parallel::LossScale next_loss_scale(parallel::LossScale scale, bool overflowed, int64_t window);

struct Update {
  StepHyperparameters hyperparameters;
  double gradient_scale = 1;
  int64_t number = 1;         ///< Counted from 1, for Adam's bias correction.
  std::vector<double> trust;  ///< Lamb's ratios, by parameter.
};

double weight_decay_of(const config::OptimizerConfig& optimizer, const ParameterSpec& parameter);

/// From the sums of squares of each whole parameter's weights and direction, in pairs.
std::vector<double> trust_ratios(const config::OptimizerConfig& optimizer,
                                 const std::vector<double>& squares);

kernels::UpdateRule<double> update_rule(const config::OptimizerConfig& optimizer, const Update& update,
                                        const ParameterSpec& parameter, double trust = 1);

}  // namespace braid::runtime
