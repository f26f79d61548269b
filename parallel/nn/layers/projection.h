// What the linear layers, and the layers that are fused with one, are written with.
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

/// Between the ranks of a tensor group, a row layer sums its output and a column layer its input's gradient.
/// If they divide positions, each keeps only its part of those sums, and the other direction gathers instead.
at::Tensor project(const at::Tensor& x, const Projection& projection, const Context& context);

}  // namespace braid
