// The kernel interface: matrix products, attention, norms, activations, experts, convolutions, the loss and
// the optimizer update.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "kernels/arithmetic.h"
#include "kernels/dropout.h"
#include "kernels/sequences.h"
#include "support/precision.h"

namespace braid::kernels {

inline at::ScalarType scalar_type(Precision precision) {
  constexpr std::array types = {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf};
  return types.at(static_cast<size_t>(precision));
}

/// The accumulation ("wide") type for sums of `tensor`'s elements.
inline at::ScalarType wide_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

/// The tensor in that type, if it is defined.
inline at::Tensor wide(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.to(wide_type(tensor)) : tensor;
}

/// As a row's log-sum-exp, it makes every probability zero, and so the gradient of a row without a target.
inline constexpr double ignored_log_sum = 1e30;

struct MatmulOptions {
  at::Tensor bias;          ///< Added to each row, if defined. It has the operands' type.
  bool accumulate = false;  ///< Add to the output instead of replacing it.
};

/// Attention over `qkv`, which is [samples, sequence, features]: all query heads, then all key heads, then
/// all value heads. Consecutive query heads share a key/value head (grouped-query attention).
struct AttentionOptions {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  DropoutMask dropout;
  bool causal = true;
  int64_t window = 0;  ///< If causal, the sliding window: how many positions each one sees, itself included.
  bool scales = true;  ///< Divides the scores by the root of the head size.
  at::Tensor memory;   ///< Cross-attention: if defined, it has the keys and values, and `qkv` the queries.
  at::Tensor key_counts;  ///< If not causal, how many of each sample's keys come before its padding.
  at::Tensor bias;        ///< [heads, 2 × sequence - 1], of the wide type: added by key minus query position.
  double multiplier = 1;  ///< Of the scores, beside any division that `scales` asks for.
  double soft_cap = 0;    ///< If over 0, a scaled score s becomes cap × tanh(s / cap), before the bias.
  /// If set, `qkv` is one packed row, and `memory` too. Each sequence attends only to its own keys, and the
  /// bias is for the longest. They must outlive the backward pass.
  const Sequences* sequences = nullptr;
  const Sequences* memory_sequences = nullptr;
  bool is_bias_constant = false;  ///< Backward then gives no gradient for it.

  bool trains_bias() const { return bias.defined() && !is_bias_constant; }
  double scale() const {
    return scales ? multiplier / std::sqrt(static_cast<double>(head_size)) : multiplier;
  }
  const Sequences& key_sequences() const { return memory.defined() ? *memory_sequences : *sequences; }
  /// The most that any sample or sequence has.
  int64_t queries(const at::Tensor& qkv) const {
    return sequences != nullptr ? sequences->longest : qkv.size(1);
  }
  int64_t keys(const at::Tensor& qkv) const {
    return sequences != nullptr ? key_sequences().longest : (memory.defined() ? memory : qkv).size(1);
  }
};

/// The gradients of inputs that were not given are undefined.
struct AttentionGradients {
  at::Tensor qkv;
  at::Tensor memory;
  at::Tensor bias;
};

/// Attention's result, and a function from its gradient to those of its inputs, to be called at most once.
struct Attention {
  at::Tensor output;
  std::function<AttentionGradients(const at::Tensor&)> backward;
};

/// What attention takes beyond its input and output.
struct AttentionBytes {
  int64_t saved = 0;    ///< Kept for backward.
  int64_t scratch = 0;  ///< Working memory.
};

/// A residual sum, and its norm.
struct NormedSum {
  at::Tensor sum;
  at::Tensor normed;
};

/// RMSNorm of each query and key head of rows that are laid out as attention takes them. All the query heads
/// share one weight, and all the key heads the other. A weight is as long as a head.
struct HeadNormOptions {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  at::Tensor query_weight;
  at::Tensor key_weight;
  NormOptions norm;  ///< It must not be centered.
};

struct ConvolutionGradients {
  at::Tensor x;        ///< Undefined unless it was asked for.
  at::Tensor filters;  ///< Of the wide type, or of the operands'.
};

/// Square windows. The padding is at most half of their size, and is never the largest.
struct PoolOptions {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t padding = 0;

  int64_t output_side(int64_t side) const { return (side + 2 * padding - size) / stride + 1; }
};

/// The largest pixel of each window, and its index within its plane as int64. The first of equals counts.
struct Pooled {
  at::Tensor output;
  at::Tensor indices;
};

struct BatchNormOptions {
  int64_t group = 1;  ///< The number of samples that are normalised together. The last group may be short.
  double epsilon = 0;
  bool rectifies = false;  ///< A ReLU follows.
};

/// BatchNorm's result, and each group's mean and inverse deviation as [groups, 2, channels] of the wide type.
struct Normalised {
  at::Tensor output;
  at::Tensor statistics;
};

/// Consecutive rows that one matrix of a stack multiplies.
struct RowGroup {
  int64_t matrix = 0;
  Range rows;
  bool accumulate = true;  ///< In a sum of outer products, as in `MatmulOptions`.
};

struct WeightedGluGradients {
  at::Tensor x;
  at::Tensor weights;
  at::Tensor output;  ///< The forward pass's result, computed again.
};

/// The same elements of a parameter in each of its flat buffers.
struct UpdateTarget {
  at::Tensor master;
  at::Tensor gradient;
  std::vector<at::Tensor> moments;  ///< None, one (momentum) or two (Adam).
  at::Tensor working;               ///< If defined, receives the new weights in its own narrower type.
};

/// The operations that training is made of, outside autograd. This class does each with LibTorch's plain
/// operations, which serves fp64 and is the reference for the back ends that override it.
///
/// Tensors are contiguous unless a comment says otherwise. "Rows" are all dimensions but the last. Logits and
/// their gradient may have their rows `logits_stride` apart, in the products, the column sums and the loss.
/// Parameter gradients are of the wide type, and are added to.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// out = a × b. The operands may be transposed views; `out` has their type or the wide one.
  virtual void matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                      const MatmulOptions& options) const;
  virtual void add_column_sums(const at::Tensor& sums, const at::Tensor& x) const;

  /// Normalises each row. `bias` and `bias_gradient` may be undefined.
  virtual at::Tensor norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                          const NormOptions& options) const;
  /// `dropout`, and then `norm` of its result.
  virtual NormedSum add_and_norm(const at::Tensor& x, const DropoutMask& mask, const at::Tensor& residual,
                                 const at::Tensor& weight, const at::Tensor& bias,
                                 const NormOptions& options) const;
  /// Gives the gradient of `x`, plus `residual` if that is defined.
  virtual at::Tensor norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& weight_gradient, const at::Tensor& bias_gradient,
                                   const at::Tensor& residual, const NormOptions& options) const;
  /// The value heads pass through both unchanged. `weight_gradients` is [2, head size], the queries' first.
  virtual at::Tensor norm_heads(const at::Tensor& qkv, const HeadNormOptions& options) const;
  virtual at::Tensor norm_heads_backward(const at::Tensor& dy, const at::Tensor& qkv,
                                         const at::Tensor& weight_gradients,
                                         const HeadNormOptions& options) const;

  virtual at::Tensor gelu(const at::Tensor& x, GeluForm form) const;
  /// Also adds the result's column sums to `bias_gradient`, if that is defined.
  virtual at::Tensor gelu_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& bias_gradient,
                                   GeluForm form) const;

  /// A gated linear unit: activation(gate) × up, where each row of `x` is the gate followed by up.
  virtual at::Tensor glu(const at::Tensor& x, Gate gate) const;
  virtual at::Tensor glu_backward(const at::Tensor& dy, const at::Tensor& x, Gate gate) const;

  /// The columns of each row's `count` largest `scores`, as int64, in falling order and with ties in rising
  /// order of column. They are distinct even among NaNs.
  virtual at::Tensor top_k(const at::Tensor& scores, int64_t count) const;
  /// For each group, those rows of `out` = those of `a` × its matrix of `stack`, which may be transposed.
  virtual void grouped_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& stack,
                              const std::vector<RowGroup>& groups) const;
  /// For each group, its matrix of `stack` gains the transpose of its rows of `a` × its rows of `b`.
  virtual void grouped_outer_products(const at::Tensor& stack, const at::Tensor& a, const at::Tensor& b,
                                      const std::vector<RowGroup>& groups) const;
  /// `glu`, with each row multiplied by its element of `weights`, which are of the wide type.
  virtual at::Tensor weighted_glu(const at::Tensor& x, const at::Tensor& weights, Gate gate) const;
  virtual WeightedGluGradients weighted_glu_backward(const at::Tensor& dy, const at::Tensor& x,
                                                     const at::Tensor& weights, Gate gate) const;
  /// Adds each row of `terms` to the row of `sums` that `rows` names. `sums` is of the wide type.
  virtual void add_to_rows(const at::Tensor& sums, const at::Tensor& rows, const at::Tensor& terms) const;
  /// The most rows that a mixture of experts should pass through its products at once.
  virtual int64_t expert_chunk_rows() const { return int64_t{1} << 16; }

  /// Masks `x`, which is [samples, sequence, features], and adds `residual` if that is defined.
  virtual at::Tensor dropout(const at::Tensor& x, const DropoutMask& mask, const at::Tensor& residual) const;

  /// Rotary position embeddings (RoPE): rotates the query and key heads in place. `cosines` and `sines` are
  /// [sequence, pairs], of the wide type. Feature i pairs with i + pairs, and any past those stay as they
  /// are.
  virtual void rotate(const at::Tensor& qkv, const at::Tensor& cosines, const at::Tensor& sines,
                      const AttentionOptions& options) const;
  virtual Attention attention(const at::Tensor& qkv, const AttentionOptions& options) const;
  /// The names of the back ends that attention has run on so far, if there is a choice of them.
  virtual std::vector<std::string> attention_back_ends() const { return {}; }

  /// Over [samples, channels, height, width], with square filters and padding of half their size.
  virtual at::Tensor convolve(const at::Tensor& x, const at::Tensor& filters, int64_t stride) const;
  virtual ConvolutionGradients convolve_backward(const at::Tensor& dy, const at::Tensor& x,
                                                 const at::Tensor& filters, int64_t stride,
                                                 bool needs_dx) const;

  virtual Pooled max_pool(const at::Tensor& x, const PoolOptions& options) const;
  /// It reads only the shape of `x`.
  virtual at::Tensor max_pool_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& indices,
                                       const PoolOptions& options) const;

  /// `weight` and `bias` are of the wide type. Backward reads the output only if it was rectified.
  virtual Normalised batch_norm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                                const BatchNormOptions& options) const;
  virtual at::Tensor batch_norm_backward(const at::Tensor& dy, const at::Tensor& x, const Normalised& made,
                                         const at::Tensor& weight, const at::Tensor& weight_gradient,
                                         const at::Tensor& bias_gradient,
                                         const BatchNormOptions& options) const;

  /// How many elements apart the rows of logits are best kept.
  virtual int64_t logits_stride(int64_t classes) const { return classes; }
  /// Replaces each of `logits` [rows, classes] by cap × tanh(logit / cap).
  virtual void cap_logits(const at::Tensor& logits, double cap) const;
  /// For `logits` [rows, classes] that may be one part of a vocabulary, gives [2, rows] of the wide type:
  /// each row's log-sum-exp, and its target's logit, or 0 where the target is not among these classes.
  virtual at::Tensor loss_terms(const at::Tensor& logits, const at::Tensor& targets) const;
  /// Replaces `logits` by `scale` times the cross-entropy's gradient, given the whole rows' log-sum-exp.
  /// `scale` is an fp64 scalar, on the same device so that nobody has to wait for its value.
  /// If `cap` is over 0, the logits come from `cap_logits`, and the gradient is that of its input.
  virtual void loss_backward(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& log_sums,
                             const at::Tensor& scale, double cap) const;
  /// Both of those, for a whole vocabulary. Gives each row's loss. A row with a negative target has no loss
  /// and no gradient.
  virtual at::Tensor loss_and_gradient(const at::Tensor& logits, const at::Tensor& targets,
                                       const at::Tensor& scale, double cap) const;

  /// `sum` is an fp64 scalar, and `x` is of the wide type.
  virtual void add_squares(const at::Tensor& sum, const at::Tensor& x) const;
  virtual void update(const UpdateTarget& target, const UpdateRule<double>& rule) const;

  /// For memory estimates: how many tensors of its operand's size an operation allocates temporarily, and the
  /// working memory of a linear layer's products and of attention.
  virtual int64_t temporaries() const;
  virtual int64_t linear_scratch_bytes(const at::Tensor& /*x*/, int64_t /*outputs*/) const { return 0; }
  virtual AttentionBytes attention_bytes(const at::Tensor& qkv, const AttentionOptions& options) const;
  /// At most how many wide copies of its operands a convolution makes, as the libraries change their layouts.
  virtual int64_t convolution_copies(const at::Tensor& /*x*/) const { return 2; }

 protected:
  /// The mask's factors for a tensor like `like`, which is [samples, heads, positions, columns].
  virtual at::Tensor dropout_factors(const DropoutMask& mask, const at::Tensor& like) const;
  /// An operand in the type in which LibTorch should convolve it.
  virtual at::Tensor for_convolving(const at::Tensor& x) const;
};

}  // namespace braid::kernels
