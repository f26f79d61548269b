// Copies that bypass the cache, with non-temporal stores.
#pragma once

#include <ATen/core/Tensor.h>

namespace braid::kernels::cpu {

/// Copies between contiguous tensors of one size and type, on all the rank's threads. It is for a target that
/// will not be read soon, which is neither fetched into the cache nor left there.
void copy_past_cache(const at::Tensor& to, const at::Tensor& from);

}  // namespace braid::kernels::cpu
