// The implementation of the linear layers, and of the layers that are fused with one.
#pragma once

#include "parallel/nn/block.h"

namespace braid {

enum class ProjectionSplit { none, column, row };

/// One use of a linear layer.
struct Projection {
  ParameterRef weight;
  ParameterRef bias;
  ProjectionSplit split = ProjectionSplit::none;
  bool gives_logits = false;  ///< Its rows, and those of their gradient, are `Kernels::logits_stride` apart.
  bool sums_bias = true;      ///< Otherwise the next layer's backward adds to the bias's gradient.
};

/// Between the ranks of a tensor group, a row layer all-reduces its output and a column layer its input's
/// gradient. Under sequence parallelism those become reduce-scatters, and the other pass all-gathers.
at::Tensor project(const at::Tensor& x, const Projection& projection, const Context& context);

}  // namespace braid
