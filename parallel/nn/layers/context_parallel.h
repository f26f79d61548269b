// Context parallelism as in DeepSpeed-Ulysses. Outside attention a rank has some positions of all heads. One
// all-to-all gives it all positions of some heads instead, and another turns attention's result back.
#pragma once

#include "parallel/nn/layers/attention.h"

namespace braid {

/// The heads that a context rank attends with, counted among those of its tensor rank.
struct ContextHeads {
  Range queries;
  Range keys;  ///< Its key/value heads. Ranks that outnumber those share one, and divide its query heads.
};

/// Rank 0 has the most. A rank has none if there are fewer query heads than ranks.
ContextHeads context_heads(LocalHeads heads, Share context);

/// Attention over whole sequences, for those heads and in a context that is not divided.
using WholeAttention =
    std::function<at::Tensor(const at::Tensor& qkv, LocalHeads heads, const Context& context)>;

/// Runs it between the two all-to-alls. `qkv` and the result have this rank's positions.
at::Tensor attend_across_context(const at::Tensor& qkv, LocalHeads heads, int64_t head_size,
                                 const WholeAttention& attend_whole, const Context& context);

}  // namespace braid
