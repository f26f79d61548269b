// Attention over packed sequences, for kernels that take only samples of one length.
#pragma once

#include "kernels/kernels.h"

namespace braid::kernels {

/// Calls `kernels` once for each run of consecutive sequences that are equally long.
Attention attention_by_length(const Kernels& kernels, const at::Tensor& qkv, const AttentionOptions& options);
AttentionBytes attention_bytes_by_length(const Kernels& kernels, const at::Tensor& qkv,
                                         const AttentionOptions& options);

}  // namespace braid::kernels
