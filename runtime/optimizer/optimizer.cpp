#include "runtime/optimizer/optimizer.h"

#include <algorithm>
#include <cmath>

namespace braid::runtime {

std::vector<std::string> slot_names(const config::OptimizerConfig& optimizer) {
  if (optimizer.type != config::OptimizerType::sgd) {
    return {"weights", "first_moment", "second_moment"};
  }
  if (optimizer.momentum > 0) {
    return {"weights", "momentum"};
  }
  return {"weights"};
}

double clip_factor(double norm, double clip) { return clip > 0 ? std::min(1.0, clip / (norm + 1e-6)) : 1; }

parallel::LossScale next_loss_scale(parallel::LossScale scale, bool overflowed, int64_t window) {
  if (window == 0) {
    return scale;
  }
  if (overflowed) {
    return {std::max(1.0, scale.value / 2), 0};
  }
  if (scale.clean_steps + 1 < window) {
    return {scale.value, scale.clean_steps + 1};
  }
  return {std::min(2 * scale.value, config::largest_loss_scale), 0};
}

double weight_decay_of(const config::OptimizerConfig& optimizer, const ParameterSpec& parameter) {
  return optimizer.decays_all || parameter.decays() ? optimizer.weight_decay : 0;
}

std::vector<double> trust_ratios(const config::OptimizerConfig& optimizer,
                                 const std::vector<double>& squares) {
  const auto [least, most] = optimizer.trust_bounds;
  std::vector<double> ratios;
  for (size_t index = 0; index < squares.size(); index += 2) {
    const bool is_defined = squares[index] > 0 && squares[index + 1] > 0;
    ratios.push_back(is_defined ? std::clamp(std::sqrt(squares[index] / squares[index + 1]), least, most)
                                : 1);
  }
  return ratios;
}

kernels::UpdateRule<double> update_rule(const config::OptimizerConfig& optimizer, const Update& update,
                                        const ParameterSpec& parameter, double trust) {
  const double decay = weight_decay_of(optimizer, parameter);
  const auto [lr, beta1] = update.hyperparameters;
  kernels::UpdateRule<double> rule{.gradient_scale = update.gradient_scale, .step_size = lr};
  if (optimizer.type == config::OptimizerType::sgd) {
    rule.penalty = decay;
    rule.keep_first = optimizer.momentum;
    rule.looks_ahead = optimizer.nesterov;
    return rule;
  }

  const double beta2 = optimizer.betas[1];
  const auto correction = [&](double beta) {
    return optimizer.bias_correction ? 1 - std::pow(beta, static_cast<double>(update.number)) : 1;
  };
  rule.step_size /= correction(beta1);
  rule.keep_first = beta1;
  rule.add_first = 1 - beta1;
  rule.keep_second = beta2;
  rule.add_second = 1 - beta2;
  rule.epsilon = optimizer.eps;
  if (optimizer.type == config::OptimizerType::lamb) {
    // The correction scales the whole step, where the trust ratio cannot cancel it.
    rule.step_size *= trust * std::sqrt(correction(beta2));
    rule.shrink = 1 - rule.step_size * decay;
    return rule;
  }
  rule.second_scale = 1 / std::sqrt(correction(beta2));
  if (optimizer.type == config::OptimizerType::adam) {
    rule.penalty = decay;
  }
  if (optimizer.type == config::OptimizerType::adamw) {
    rule.shrink = 1 - lr * decay;
  }
  return rule;
}

}  // namespace braid::runtime
