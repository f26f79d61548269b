#pragma once

#include "parallel/nn/layers/attention.h"
#include "parallel/nn/layers/pointwise.h"

namespace braid {

struct TransformerConfig {
  AttentionConfig attention;  ///< Its width is the whole layer's.
  NormOptions norm;
  bool post_norm = false;     ///< Each norm follows its residual sum, instead of preceding its branch.
  bool reads_memory = false;  ///< It also attends to the value "memory".
  int64_t mlp = 0;
  Activation activation = Activation::gelu_new;
  LinearOptions up;
  LinearOptions down;
  double dropout = 0;      ///< Of each branch's output.
  double mlp_dropout = 0;  ///< After the activation.
};

/// The layer that every text family is made of. It reads and replaces the value "hidden".
class TransformerLayer final : public Block {
 public:
  TransformerLayer(const Scope& scope, const TransformerConfig& config);

  std::vector<std::string> inputs() const override;
  Values forward(const Values& inputs, const Context& context) const override;
  bool divides_positions() const override { return true; }

 private:
  // The norm and the dropout of one branch.
  struct Residual {
    Residual(const Scope& scope, const std::string& branch, const TransformerConfig& config);

    Norm norm;
    Dropout dropout;
  };

  struct Branch {
    const Residual* around;
    std::function<at::Tensor(const at::Tensor&)> run;
  };

  struct Cross {
    Residual residual;
    CrossAttention attention;
  };

  static at::Tensor with_norms_before(const std::vector<Branch>& branches, const at::Tensor& x,
                                      const Context& context);
  static at::Tensor with_norms_after(const std::vector<Branch>& branches, at::Tensor x,
                                     const Context& context);

  bool post_norm_;
  Activation activation_;
  Residual around_attention_;
  SelfAttention attention_;
  std::optional<Cross> cross_;
  Residual around_mlp_;
  ColumnLinear up_;
  Dropout mlp_dropout_;
  RowLinear down_;
};

}  // namespace braid
