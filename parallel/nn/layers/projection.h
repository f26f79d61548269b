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
/// Any of the stacked weights may be frozen, or have an adapter.
at::Tensor project(const at::Tensor& x, const Projection& projection, const Context& context);

/// A matrix view with a row for each position, and some of its columns.
inline at::Tensor rows_of(const at::Tensor& x) { return x.view({-1, x.size(-1)}); }
inline at::Tensor columns_of(const at::Tensor& x, Range columns) {
  return rows_of(x).narrow(1, columns.begin, columns.size());
}

/// Adds `dy`ᵀ × `x`, which are matrices, to the gradient of a trained weight.
void add_weight_gradient(ParameterRef weight, const at::Tensor& dy, const at::Tensor& x,
                         const Context& context);

}  // namespace braid
