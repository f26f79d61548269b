// The feed-forward part of a transformer layer.
#pragma once

#include "parallel/nn/layers/pointwise.h"

namespace braid {

struct TransformerMlpConfig {
  int64_t hidden = 0;    ///< The width of its input and its output.
  int64_t features = 0;  ///< The width in between.
  Activation activation = Activation::gelu_new;
  LinearOptions up;  ///< Also for the gate.
  LinearOptions down;
  double dropout = 0;  ///< After the activation.
};

/// The layers "up", "down" and, with a gated activation, "gate". Tensor ranks divide the features.
class TransformerMlp {
 public:
  TransformerMlp(const Scope& scope, const TransformerMlpConfig& config);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  Activation activation_;
  ColumnLinear up_;
  Dropout dropout_;
  RowLinear down_;
};

}  // namespace braid
