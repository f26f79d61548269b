// Attention's operands as LibTorch's operations want them: [samples, heads, positions, features].
#pragma once

#include "kernels/kernels.h"

namespace braid::kernels {

/// Views of [samples, positions, features] by head, and back.
at::Tensor split_heads(const at::Tensor& x, int64_t head_size);
at::Tensor join_heads(const at::Tensor& x);

/// Views of the queries, the keys and the values.
std::vector<at::Tensor> attention_parts(const at::Tensor& qkv, const AttentionOptions& options);
/// Lays the gradients of those out as the inputs were.
AttentionGradients join_gradients(const std::vector<at::Tensor>& parts, const AttentionOptions& options);

/// Whether a window hides any key that the causal mask does not.
bool has_window(const at::Tensor& qkv, const AttentionOptions& options);
/// Whether anything but the causal mask is added to the scores.
bool has_offsets(const at::Tensor& qkv, const AttentionOptions& options);
/// What is added to them, in a shape that broadcasts: the bias, and minus infinity where a key is hidden.
at::Tensor score_offsets(const at::Tensor& qkv, const AttentionOptions& options, at::ScalarType type);
/// The bias's gradient, from that of the scores.
at::Tensor score_bias_gradient(const at::Tensor& dscores, const AttentionOptions& options);

}  // namespace braid::kernels
