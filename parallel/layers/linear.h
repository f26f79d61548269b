// Linear layers, split for tensor parallelism. A column layer followed by a row layer needs one sum over
// the tensor group in each direction. Weights are [outputs, inputs].
#pragma once

#include "parallel/model.h"

namespace braid {

/// A dimension that is divided among tensor ranks: `count` units, each of `granule` features.
struct Features {
  int64_t count = 0;
  int64_t granule = 1;
  std::string unit;

  int64_t size() const { return count * granule; }
  TensorSplit split_along(int axis) const { return {axis, granule, unit}; }
};

struct LinearOptions {
  bool bias = true;
  float deviation = 0.02F;  ///< Of the initial weights.
};

/// Takes whole rows, and gives this rank's part of each of its outputs, side by side.
class ColumnLinear {
 public:
  struct Output {
    std::string name;
    Features features;
  };

  ColumnLinear(const Scope& scope, int64_t inputs, const std::vector<Output>& outputs, LinearOptions options);
  /// Uses a weight that another layer has declared.
  explicit ColumnLinear(ParameterRef weight) : weight_(weight) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  ParameterRef weight_;
  ParameterRef bias_;
};

/// Takes this rank's part of each row, and gives whole rows.
class RowLinear {
 public:
  RowLinear(const Scope& scope, const Features& inputs, int64_t outputs, LinearOptions options);

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  ParameterRef weight_;
  ParameterRef bias_;
};

}  // namespace braid
