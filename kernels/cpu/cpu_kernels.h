// The CPU back end of `Kernels`.
#pragma once

#include "kernels/kernels.h"

namespace braid::kernels {

/// The tuned CPU kernels, for fp32, bf16 and fp16. They compute in fp32, and give the same bits in every run
/// with the same processor and number of threads.
class CpuKernels final : public Kernels {
 public:
  using Tensor = at::Tensor;

  void matmul(const Tensor& out, const Tensor& a, const Tensor& b,
              const MatmulOptions& options) const override;
  void add_column_sums(const Tensor& sums, const Tensor& x) const override;
  Tensor norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
              const NormOptions& options) const override;
  NormedSum add_and_norm(const Tensor& x, const DropoutMask& mask, const Tensor& residual,
                         const Tensor& weight, const Tensor& bias, const NormOptions& options) const override;
  Tensor norm_backward(const Tensor& dy, const Tensor& x, const Tensor& weight, const Tensor& weight_gradient,
                       const Tensor& bias_gradient, const Tensor& residual,
                       const NormOptions& options) const override;
  Tensor norm_heads(const Tensor& qkv, const HeadNormOptions& options) const override;
  Tensor norm_heads_backward(const Tensor& dy, const Tensor& qkv, const Tensor& weight_gradients,
                             const HeadNormOptions& options) const override;
  Tensor gelu(const Tensor& x, GeluForm form) const override;
  Tensor gelu_backward(const Tensor& dy, const Tensor& x, const Tensor& bias_gradient,
                       GeluForm form) const override;
  Tensor glu(const Tensor& x, Gate gate) const override;
  Tensor glu_backward(const Tensor& dy, const Tensor& x, Gate gate) const override;
  Tensor top_k(const Tensor& scores, int64_t count) const override;
  Tensor weighted_glu(const Tensor& x, const Tensor& weights, Gate gate) const override;
  WeightedGluGradients weighted_glu_backward(const Tensor& dy, const Tensor& x, const Tensor& weights,
                                             Gate gate) const override;
  void add_to_rows(const Tensor& sums, const Tensor& rows, const Tensor& terms) const override;
  int64_t expert_chunk_rows() const override;
  Tensor dropout(const Tensor& x, const DropoutMask& mask, const Tensor& residual) const override;
  void rotate(const Tensor& qkv, const Tensor& cosines, const Tensor& sines,
              const AttentionOptions& options) const override;
  Attention attention(const Tensor& qkv, const AttentionOptions& options) const override;
  Tensor convolve(const Tensor& x, const Tensor& filters, int64_t stride) const override;
  ConvolutionGradients convolve_backward(const Tensor& dy, const Tensor& x, const Tensor& filters,
                                         int64_t stride, bool needs_dx) const override;
  Pooled max_pool(const Tensor& x, const PoolOptions& options) const override;
  Normalised batch_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const BatchNormOptions& options) const override;
  Tensor batch_norm_backward(const Tensor& dy, const Tensor& x, const Normalised& made, const Tensor& weight,
                             const Tensor& weight_gradient, const Tensor& bias_gradient,
                             const BatchNormOptions& options) const override;
  void cap_logits(const Tensor& logits, double cap) const override;
  Tensor loss_terms(const Tensor& logits, const Tensor& targets) const override;
  void loss_backward(const Tensor& logits, const Tensor& targets, const Tensor& log_sums, const Tensor& scale,
                     double cap) const override;
  Tensor loss_and_gradient(const Tensor& logits, const Tensor& targets, const Tensor& scale,
                           double cap) const override;
  void add_squares(const Tensor& sum, const Tensor& x) const override;
  void update(const UpdateTarget& target, const UpdateRule<double>& rule) const override;
  int64_t temporaries() const override { return 0; }
  int64_t linear_scratch_bytes(const Tensor& x, int64_t outputs) const override;
  AttentionBytes attention_bytes(const Tensor& qkv, const AttentionOptions& options) const override;
  int64_t convolution_copies(const Tensor& x) const override;

 protected:
  Tensor for_convolving(const Tensor& x) const override;
};

}  // namespace braid::kernels
