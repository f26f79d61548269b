#include "parallel/nn/layers/preference.h"

#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/stack.h>

#include "parallel/nn/layer_support.h"

namespace braid {

using at::Tensor;

Values preference_loss(const Tensor& log_probabilities, double beta, const Context& context) {
  const auto results = [&](const Tensor& loss, const Tensor& margin, const Tensor& accuracy) {
    return Values{{loss_value, loss},
                  {"reward_margin", margin},
                  {"reward_accuracy", accuracy},
                  {log_probabilities_value, untracked(log_probabilities)}};
  };
  if (context.trace != nullptr) {
    return results(log_probabilities, log_probabilities, log_probabilities);
  }
  Tensor rewards = untracked(log_probabilities);
  if (context.fields->contains(reference_field)) {
    rewards = rewards.sub(context.field(reference_field));
  }
  rewards = rewards.mul(beta).view({-1, 2});
  const Tensor margins = rewards.select(1, 0).sub(rewards.select(1, 1));
  const Tensor loss =
      with_backward({log_probabilities}, at::log_sigmoid(margins).sum().neg_(), [=](const Tensor& scale) {
        const Tensor rejected = margins.neg().sigmoid_().mul_(scale).mul_(beta);
        return std::vector{at::stack({rejected.neg(), rejected}, 1).flatten()};
      });
  return results(loss, margins.sum(), margins.gt(0).sum(at::kDouble));
}

}  // namespace braid
