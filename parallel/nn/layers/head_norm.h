// The norms of attention's queries and keys (QK norm).
#pragma once

#include "kernels/norm_options.h"
#include "parallel/nn/model.h"

namespace braid {

namespace kernels {
struct HeadNormOptions;
}  // namespace kernels

/// An RMSNorm of each query head, "q_norm", and of each key head, "k_norm". All the heads of a kind share one
/// weight, so every tensor rank has a copy of it, and backward sums its gradient over them.
class HeadNorm {
 public:
  HeadNorm(const Scope& scope, int64_t heads, int64_t kv_heads, int64_t head_size, NormOptions options);
  /// Each row has this tensor rank's query heads, key heads and value heads. The last are left as they are.
  at::Tensor operator()(const at::Tensor& qkv, const Context& context) const;

 private:
  bool is_trained(const Context& context) const;
  at::Tensor record(const at::Tensor& qkv, const Context& context) const;
  at::Tensor backward(const at::Tensor& dy, const at::Tensor& qkv, const Context& context) const;
  kernels::HeadNormOptions kernel_options(const Context& context) const;

  int64_t heads_;
  int64_t kv_heads_;
  int64_t head_size_;
  NormOptions options_;
  ParameterRef query_weight_;
  ParameterRef key_weight_;
};

}  // namespace braid
