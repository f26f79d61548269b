#pragma once

#include "parallel/layers/attention.h"
#include "parallel/layers/pointwise.h"

namespace braid {

enum class Activation { gelu, swiglu };

struct TransformerConfig {
  AttentionConfig attention;  ///< Its width and its dropout rate are the whole layer's.
  NormOptions norm;
  int64_t mlp = 0;
  Activation activation = Activation::gelu;
  LinearOptions input;   ///< For the projections that read the residual stream.
  LinearOptions output;  ///< For those that write to it.
};

/// The pre-norm transformer layer that every text family is made of.
class TransformerLayer final : public Block {
 public:
  TransformerLayer(const Scope& scope, const TransformerConfig& config);

  std::vector<std::string> inputs() const override { return {"hidden"}; }
  Values forward(const Values& inputs, const Context& context) const override;

 private:
  at::Tensor mlp(const at::Tensor& x, const Context& context) const;

  Activation activation_;
  Norm attention_norm_;
  SelfAttention attention_;
  Dropout attention_dropout_;
  Norm mlp_norm_;
  ColumnLinear up_;
  RowLinear down_;
  Dropout mlp_dropout_;
};

}  // namespace braid
