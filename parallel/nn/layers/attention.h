// Multi-head and grouped-query attention, with rotary or relative positions.
#pragma once

#include "parallel/nn/layers/head_norm.h"
#include "parallel/nn/layers/linear.h"
#include "parallel/nn/layers/rotary.h"

namespace braid {

/// T5's relative position bias: what each head adds to a score, by the distance from query to key. Near
/// distances have a bucket each, and far ones share.
class RelativeBias {
 public:
  RelativeBias(const Scope& scope, int64_t heads, int64_t buckets, int64_t max_distance, float deviation);
  /// This rank's heads' values, for each distance within a sequence like `x`.
  at::Tensor operator()(const at::Tensor& x, bool causal, const Context& context) const;

 private:
  int64_t buckets_;
  int64_t max_distance_;
  ParameterRef weight_;
};

struct AttentionConfig {
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;   ///< Fewer than `heads` for grouped-query attention. Zero for as many.
  int64_t head_size = 0;  ///< Zero for `hidden` / `heads`.
  double dropout = 0;
  bool causal = true;
  int64_t window = 0;        ///< If causal, the sliding window, which counts the position itself.
  std::string length_field;  ///< If not causal, the field that counts the keys before the padding.
  bool scales = true;        ///< Divides the scores by the square root of the head size.
  std::optional<Rotary> rotary;
  std::optional<RelativeBias> bias;
  LinearOptions input;  ///< For q, k and v.
  float query_gain = 1;
  LinearOptions output;
  double score_multiplier = 1;  ///< Beside any division that `scales` asks for.
  double soft_cap = 0;          ///< If over 0, a scaled score s becomes cap × tanh(s / cap).
  /// In self-attention, an RMSNorm of each query and key head (QK norm), before any rotation.
  std::optional<NormOptions> head_norm;
  /// ALiBi, in place of `bias`: each head adds its slope × (key − query position) to the scaled scores.
  std::vector<double> slopes;
};

/// The heads that one tensor rank has.
struct LocalHeads {
  Range queries;
  int64_t kv_heads = 0;
};

/// Attention without its projections. Each row of `qkv` has the query, key and value heads, and rotary
/// positions overwrite it. If `memory` is defined, that has the keys and values instead. `site` keys the
/// dropout and the key/value cache.
at::Tensor attend(const at::Tensor& qkv, const at::Tensor& memory, const AttentionConfig& config,
                  LocalHeads heads, const std::string& site, const Context& context);

/// Attention with its four projections. A tensor rank takes whole key/value heads, with the query heads that
/// use them.
class SelfAttention {
 public:
  SelfAttention(const Scope& scope, const AttentionConfig& config);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  AttentionConfig config_;
  std::string site_;
  ColumnLinear qkv_;
  RowLinear out_;
  std::optional<HeadNorm> head_norm_;
};

/// The same, with keys and values from another sequence. It is not causal, and has no position encoding.
class CrossAttention {
 public:
  CrossAttention(const Scope& scope, const AttentionConfig& config);
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& memory, const Context& context) const;

 private:
  AttentionConfig config_;
  std::string site_;
  ColumnLinear q_;
  ColumnLinear kv_;
  RowLinear out_;
};

}  // namespace braid
