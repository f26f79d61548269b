// Linear layers, split for tensor parallelism. As in Megatron, a column-parallel layer followed by a
// row-parallel one needs one all-reduce in each pass. Weights are [outputs, inputs].
#pragma once

#include "parallel/nn/model.h"

namespace braid {

/// A dimension that is divided among tensor ranks: `count` units, each of `granule` features.
struct Features {
  int64_t count = 0;
  int64_t granule = 1;
  std::string unit = "feature";
  int64_t alignment = 1;  ///< Ranks take the units in multiples of this, except for the last few.

  int64_t size() const { return count * granule; }
  /// The features that one tensor rank has.
  Range share(Share tensor) const { return split(size(), tensor, alignment * granule); }
  TensorSplit split_along(int axis) const { return {axis, alignment * granule, unit}; }
};

/// Single features, which ranks take eight at a time where there are many, as a GPU's matmuls prefer.
inline Features aligned_features(int64_t count, const std::string& unit) {
  if (count < 512) {
    return {.count = count, .unit = unit};
  }
  return {.count = count, .unit = unit + " block", .alignment = 8};
}

struct LinearOptions {
  bool bias = true;
  float deviation = 0.02F;  ///< Of the initial weights.
};

/// Replicated: it takes and returns full rows. Every tensor rank does all of its work, so it is for small
/// layers.
class Linear {
 public:
  Linear(const Scope& scope, int64_t inputs, int64_t outputs, LinearOptions options = {});
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  ParameterRef weight_;
  ParameterRef bias_;
};

/// Column-parallel: it takes full rows, and returns this rank's part of each of its outputs, side by side.
class ColumnLinear {
 public:
  struct Output {
    std::string name;
    Features features;
    float gain = 1;  ///< Multiplies the deviation of its initial weights.
  };

  ColumnLinear(const Scope& scope, int64_t inputs, const std::vector<Output>& outputs,
               LinearOptions options = {});
  /// Uses parameters that are declared elsewhere.
  explicit ColumnLinear(ParameterRef weight, ParameterRef bias = {}) : weight_(weight), bias_(bias) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

  /// For layers that are fused with this one.
  ParameterRef weight() const { return weight_; }
  ParameterRef bias() const { return bias_; }

 private:
  ParameterRef weight_;
  ParameterRef bias_;
};

/// Row-parallel: it takes this rank's part of each row, and returns full rows.
class RowLinear {
 public:
  RowLinear(const Scope& scope, const Features& inputs, int64_t outputs, LinearOptions options = {});

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  ParameterRef weight_;
  ParameterRef bias_;
};

}  // namespace braid
