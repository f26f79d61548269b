#pragma once

#include "parallel/layers/linear.h"

namespace braid {

struct AttentionConfig {
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;               ///< Fewer than `heads` for grouped-query attention.
  std::optional<double> rotary_base;  ///< If set, queries and keys are turned by their positions.
  double dropout = 0;
};

/// Causal self-attention with its four projections. A tensor rank takes whole key/value heads, with the
/// query heads that use them.
class SelfAttention {
 public:
  SelfAttention(const Scope& scope, const AttentionConfig& config, LinearOptions input, LinearOptions output);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  at::Tensor attend(const at::Tensor& qkv, const Context& context) const;

  AttentionConfig config_;
  std::string site_;
  ColumnLinear qkv_;
  RowLinear out_;
};

}  // namespace braid
