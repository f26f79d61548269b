// Matrix products (GEMM) through oneDNN, or through LibTorch in a build without it.
#pragma once

#include "kernels/kernels.h"

namespace braid::kernels::cpu {

/// Whether this processor multiplies bf16 matrices faster than fp32 ones.
bool has_fast_bf16();

/// `Kernels::matmul` by the library that this build has. It takes fp32 operands, and bf16 ones only
/// where `has_fast_bf16()`. Rows or columns of each matrix are contiguous.
void product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const MatmulOptions& options);

/// Whether that is at least as fast as the plain kernel, for this right operand.
bool product_suits(const at::Tensor& b);

}  // namespace braid::kernels::cpu
