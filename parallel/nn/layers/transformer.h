// The transformer layer: an attention and an MLP, each in a residual connection with a norm.
#pragma once

#include <functional>

#include "parallel/nn/layers/attention.h"
#include "parallel/nn/layers/mlp.h"

namespace braid {

struct TransformerConfig;

/// What runs inside a residual connection. It takes and returns full rows, as `SelfAttention` and
/// `TransformerMlp` do.
using Sublayer = std::function<at::Tensor(const at::Tensor&, const Context&)>;
/// Declares a sublayer's parameters under the scope "attention" or "mlp" of one layer.
using SublayerFactory = std::function<Sublayer(const Scope&, const TransformerConfig&)>;

struct TransformerConfig {
  AttentionConfig attention;  ///< Its width is the whole layer's.
  NormOptions norm;
  bool post_norm = false;     ///< Each norm follows its residual sum, instead of preceding its branch.
  bool reads_memory = false;  ///< It also has cross-attention to the value "memory".
  int64_t mlp = 0;
  Activation activation = Activation::gelu_new;
  LinearOptions up;
  LinearOptions down;
  double dropout = 0;              ///< Of each sublayer's output.
  double mlp_dropout = 0;          ///< After the activation.
  bool norms_outputs = false;      ///< Each sublayer's output has a norm too, inside the residual branch.
  double residual_multiplier = 1;  ///< Of each sublayer's output.

  /// If set, these replace `SelfAttention` and `TransformerMlp`, with a mixture of experts, say. A
  /// replacement must be made of the kit's layers, because under sequence parallelism it is given only some
  /// of the positions.
  SublayerFactory make_attention;
  SublayerFactory make_mlp;

  TransformerMlpConfig mlp_config() const;
};

/// The layer that every text family is made of. It reads and replaces the value "hidden".
class TransformerLayer final : public Block {
 public:
  TransformerLayer(const Scope& scope, const TransformerConfig& config);

  std::vector<std::string> inputs() const override;
  Values forward(const Values& inputs, const Context& context) const override;
  bool divides_positions() const override { return true; }

 private:
  // A residual connection around one sublayer, which may also read the block's other inputs.
  struct Residual {
    Residual(const Scope& scope, const std::string& name, const TransformerConfig& config);

    // What the branch adds to the stream, but for its dropout.
    at::Tensor branch(const at::Tensor& x, const Values& inputs, const Context& context) const;

    Norm norm;
    std::optional<Norm> output_norm;
    double multiplier;
    Dropout dropout;
    std::function<at::Tensor(const at::Tensor&, const Values&, const Context&)> sublayer;
  };

  void add_residual(const Scope& scope, const std::string& name, const TransformerConfig& config,
                    const SublayerFactory& make);
  at::Tensor forward_pre_norm(const Values& inputs, const Context& context) const;
  at::Tensor forward_post_norm(const Values& inputs, const Context& context) const;

  bool post_norm_;
  bool reads_memory_;
  std::vector<Residual> residuals_;  // In the order in which they run.
};

}  // namespace braid
