// What a step reports about its mixtures of experts.
#pragma once

#include <ATen/core/Tensor.h>

#include "parallel/plan/spec.h"

namespace braid::runtime {

/// By layer and expert: the tokens that have chosen it, as a multiple of the layer's mean.
using ExpertLoads = std::vector<std::vector<double>>;

/// `counts` are those of `RoutingTotals`, summed over all ranks.
ExpertLoads expert_loads(const ModelSpec& spec, const at::Tensor& counts);

/// The smallest and the largest of any layer.
std::pair<double, double> load_range(const ExpertLoads& loads);

}  // namespace braid::runtime
