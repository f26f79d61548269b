#include "runtime/optimizer.h"

#include <algorithm>
#include <numbers>

namespace braid {

std::vector<std::string> field_names(const OptimizerConfig& optimizer) {
  if (optimizer.type != OptimizerType::sgd) return {"weights", "first_moment", "second_moment"};
  if (optimizer.momentum > 0) return {"weights", "momentum"};
  return {"weights"};
}

double learning_rate(double peak, const ScheduleConfig& schedule, int64_t step, int64_t steps) {
  const int64_t warmup = schedule.warmup_steps;
  if (step <= warmup) return peak * static_cast<double>(step) / static_cast<double>(warmup);
  if (schedule.type == ScheduleType::constant) return peak;
  const int64_t length = schedule.decay_steps.value_or(steps) - warmup;
  const double done = std::min(1.0, static_cast<double>(step - warmup) / static_cast<double>(length));
  const double left =
      schedule.type == ScheduleType::linear ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2;
  return schedule.min_lr + (peak - schedule.min_lr) * left;
}

double clip_factor(double norm, double clip) { return clip > 0 ? std::min(1.0, clip / (norm + 1e-6)) : 1; }

LossScale next_loss_scale(LossScale scale, bool overflowed, int64_t window) {
  if (overflowed) return {std::max(1.0, scale.value / 2), 0};
  if (scale.clean_steps + 1 < window) return {scale.value, scale.clean_steps + 1};
  return {std::min(2 * scale.value, largest_loss_scale), 0};
}

UpdateRule<double> update_rule(const OptimizerConfig& optimizer, const Update& update, bool decays) {
  const double decay = decays ? optimizer.weight_decay : 0;
  const bool decoupled = optimizer.type == OptimizerType::adamw;
  UpdateRule<double> rule{.gradient_scale = update.gradient_scale,
                          .penalty = decoupled ? 0 : decay,
                          .shrink = decoupled ? 1 - update.lr * decay : 1,
                          .step_size = update.lr,
                          .keep_first = optimizer.momentum};
  if (optimizer.type == OptimizerType::sgd) return rule;

  const auto [beta1, beta2] = optimizer.betas;
  const auto number = static_cast<double>(update.number);
  rule.step_size /= 1 - std::pow(beta1, number);
  rule.keep_first = beta1;
  rule.add_first = 1 - beta1;
  rule.keep_second = beta2;
  rule.add_second = 1 - beta2;
  rule.second_scale = 1 / std::sqrt(1 - std::pow(beta2, number));
  rule.epsilon = optimizer.eps;
  return rule;
}

}  // namespace braid
