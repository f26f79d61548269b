// What the mixtures of experts of a model report about a step.
#pragma once

#include <ATen/core/Tensor.h>

namespace braid {

/// Sums over one rank's tokens. Both are fp64.
struct RoutingTotals {
  at::Tensor balance_loss;  ///< A scalar on the device: over all samples and layers, before any weight.
  at::Tensor counts;        ///< [layers, most experts] on the host: the tokens that have chosen each expert.
};

}  // namespace braid
