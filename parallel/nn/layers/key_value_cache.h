// The key/value cache, with which generating a token costs one position in each layer.
#pragma once

#include "kernels/kernels.h"
#include "parallel/nn/block.h"

namespace braid {

/// What the attention layers keep of one sequence, by their names. The first pass may have any number of
/// positions, and each later pass has the next one. There is no backward pass, and no dropout.
class KeyValueCache {
 public:
  /// The attention of the positions in `qkv`, which are already rotated. Self-attention must be causal: they
  /// join those that `layer` has seen, and any bias is for the whole sequence so far.
  at::Tensor attend(const std::string& layer, const at::Tensor& qkv, const kernels::AttentionOptions& options,
                    const kernels::Kernels& kernels);

  /// Cross-attention's keys and values. They never change, so only the first pass calls `project`.
  at::Tensor memory(const std::string& layer, const std::function<at::Tensor()>& project);

 private:
  // One layer's keys and values, in a buffer with room for more. Those that have left its window are dropped.
  class History {
   public:
    bool is_empty() const { return !buffer_.defined(); }
    // `heads` and `visible` are [key heads and then value heads, positions, head size].
    void append(const at::Tensor& heads, int64_t window);
    at::Tensor visible() const { return buffer_.slice(1, visible_.begin, visible_.end); }

   private:
    at::Tensor buffer_;
    Range visible_;
  };

  std::map<std::string, History> histories_;
  Values memories_;
};

}  // namespace braid
