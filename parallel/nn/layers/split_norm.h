// LayerNorm or RMSNorm of rows whose features the tensor ranks divide, such as a norm over all attention
// heads.
#pragma once

#include "parallel/nn/layers/pointwise.h"

namespace braid {

/// `weight` and `bias`, which may be empty, are split as the features are. Each pass all-reduces one or two
/// numbers for each row. On one rank it is `Norm`.
class SplitNorm {
 public:
  SplitNorm(ParameterRef weight, ParameterRef bias, NormOptions options)
      : options_(options), weight_(weight), bias_(bias) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  at::Tensor record(const at::Tensor& x, const Context& context) const;
  at::Tensor gain(const Context& context) const;
  at::Tensor row_means(const at::Tensor& x, const Context& context) const;
  at::Tensor backward(const at::Tensor& dy, const at::Tensor& unit, const Context& context) const;

  NormOptions options_;
  ParameterRef weight_;
  ParameterRef bias_;
};

}  // namespace braid
