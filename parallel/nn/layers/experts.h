// A sparse mixture of experts, which takes the place of a transformer layer's MLP.
#pragma once

#include "parallel/nn/layers/pointwise.h"

namespace braid {

struct ExpertsConfig {
  int64_t hidden = 0;    ///< The width of its input and its output.
  int64_t features = 0;  ///< The width inside one expert.
  int64_t experts = 0;
  int64_t active = 0;                          ///< How many of them each token goes to.
  Activation activation = Activation::swiglu;  ///< It must be gated.
  bool normalizes = true;  ///< The chosen experts' probabilities are scaled to add up to 1.
  /// The weight of the load-balancing loss, whose gradient the layer adds by itself. docs/experts.md has the
  /// formula.
  double balance_loss = 0;
  float deviation = 0.02F;  ///< Of the initial weights.
};

/// A router chooses each token's experts, which are gated MLPs without biases, and their outputs are summed
/// by its probabilities. No token is dropped. The parameters are "router" [experts, hidden],
/// "experts.gate_up" [experts, 2, features, hidden] and "experts.down" [experts, hidden, features]. Tensor
/// ranks divide the features, and expert ranks the experts.
class MixtureOfExperts {
 public:
  MixtureOfExperts(const Scope& scope, const ExpertsConfig& config);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

  /// What the layer's parts share.
  struct Declaration {
    ExpertsConfig config;
    std::string name;
    int index = 0;  ///< Among the model's mixtures.
    ParameterRef router;
    ParameterRef gate_up;
    ParameterRef down;
  };

 private:
  std::shared_ptr<const Declaration> layer_;
};

}  // namespace braid
