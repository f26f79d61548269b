#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/arithmetic.h"
#include "kernels/dropout.h"
#include "support/precision.h"

namespace braid {

inline at::ScalarType scalar_type(Precision precision) {
  return precision == Precision::fp64   ? at::kDouble
         : precision == Precision::fp32 ? at::kFloat
                                        : at::kBFloat16;
}

/// The type in which sums of `tensor`'s elements are kept.
inline at::ScalarType wide_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

struct MatmulOptions {
  at::Tensor bias;          ///< Added to each row, if defined. It has the operands' type.
  bool accumulate = false;  ///< Add to the output instead of replacing it.
};

struct NormOptions {
  bool centered = true;  ///< LayerNorm subtracts the mean; RMSNorm does not.
  double epsilon = 1e-5;
};

/// Causal self-attention over `qkv`, which is [samples, sequence, features]: all query heads, then all
/// key heads, then all value heads. Consecutive query heads share a key/value head.
struct AttentionOptions {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  DropoutMask dropout;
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
/// Tensors are contiguous unless a comment says otherwise. "Rows" are all dimensions but the last.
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
  virtual at::Tensor norm_backward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& weight,
                                   const at::Tensor& weight_gradient, const at::Tensor& bias_gradient,
                                   const NormOptions& options) const;

  virtual at::Tensor gelu(const at::Tensor& x) const;
  virtual at::Tensor gelu_backward(const at::Tensor& dy, const at::Tensor& x) const;

  /// silu(gate) × up, where each row of `x` is the gate followed by up.
  virtual at::Tensor swiglu(const at::Tensor& x) const;
  virtual at::Tensor swiglu_backward(const at::Tensor& dy, const at::Tensor& x) const;

  /// Masks `x`, which is [samples, sequence, features], and adds `residual` if that is defined.
  virtual at::Tensor dropout(const at::Tensor& x, const DropoutMask& mask, const at::Tensor& residual) const;

  /// Turns the query and key heads in place, pairing the two halves of a head. `cosines` and `sines`
  /// are [sequence, head_size / 2], of the wide type.
  virtual void rotate(const at::Tensor& qkv, const at::Tensor& cosines, const at::Tensor& sines,
                      const AttentionOptions& options) const;
  virtual at::Tensor attention(const at::Tensor& qkv, const AttentionOptions& options) const;
  virtual at::Tensor attention_backward(const at::Tensor& dy, const at::Tensor& qkv,
                                        const AttentionOptions& options) const;

  /// For `logits` [rows, classes] that may be one part of a vocabulary, gives [2, rows] of the wide type:
  /// each row's log-sum-exp, and its target's logit, or 0 where the target is not among these classes.
  virtual at::Tensor loss_terms(const at::Tensor& logits, const at::Tensor& targets) const;
  /// Replaces `logits` by `scale` times the cross-entropy's gradient, given the whole rows' log-sum-exp.
  virtual void loss_backward(const at::Tensor& logits, const at::Tensor& targets, const at::Tensor& log_sums,
                             double scale) const;

  virtual double sum_of_squares(const at::Tensor& x) const;
  virtual void update(const UpdateTarget& target, const UpdateRule<double>& rule) const;

  /// For memory estimates: how many tensors of its operand's size an operation makes on the way, and the
  /// working memory of attention's backward pass.
  virtual int64_t temporaries() const;
  virtual int64_t attention_scratch_bytes(const at::Tensor& qkv, const AttentionOptions& options) const;
};

/// The fastest kernels for a precision on this machine.
const Kernels& kernels_for(Precision precision);

/// Whether this processor multiplies bf16 matrices faster than fp32 ones.
bool has_fast_bf16();

}  // namespace braid
