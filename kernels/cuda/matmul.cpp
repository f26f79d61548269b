#include <ATen/ops/addmm.h>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/libtorch.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

// cuBLAS reads matrices by column, so it sees a contiguous one as its transpose.
struct Operand {
  explicit Operand(const Tensor& matrix)
      : data(matrix.data_ptr()),
        type(matrix.scalar_type() == at::kFloat  ? CUDA_R_32F
             : matrix.scalar_type() == at::kHalf ? CUDA_R_16F
                                                 : CUDA_R_16BF),
        operation(matrix.is_contiguous() ? CUBLAS_OP_N : CUBLAS_OP_T),
        step(c10::checked_convert<int>(matrix.size(matrix.is_contiguous() ? 1 : 0), "int")) {
    TORCH_CHECK(matrix.is_contiguous() || matrix.t().is_contiguous(), "a matrix has gaps between its rows");
  }

  void* data;
  cudaDataType_t type;
  cublasOperation_t operation;
  int step;
};

}  // namespace

void CudaKernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                         const MatmulOptions& options) const {
  if (options.bias.defined()) {
    TORCH_CHECK(!options.accumulate, "a product with a bias replaces its output");
    // Given a vector, LibTorch has cuBLASLt add it in the product's last pass, and chooses the algorithm.
    // That pass may assume that the vector is aligned, which a parameter after one of odd size is not.
    const bool aligned = reinterpret_cast<uintptr_t>(options.bias.data_ptr()) % 16 == 0;
    Tensor result = out;
    at::addmm_out(result, aligned ? options.bias : options.bias.clone(), a, b);
    return;
  }
  // The transpose of `out` is that of b times that of a. Asking cuBLAS itself lets narrow operands add
  // straight into an fp32 gradient.
  const Operand left(b);
  const Operand right(a);
  const Operand result(out);
  const float one = 1;
  const float kept = options.accumulate ? 1 : 0;
  const auto size = [](int64_t count) { return c10::checked_convert<int>(count, "int"); };
  const cublasStatus_t status =
      cublasGemmEx(cuda::blas_handle(), left.operation, right.operation, size(out.size(1)), size(out.size(0)),
                   size(a.size(1)), &one, left.data, left.type, left.step, right.data, right.type, right.step,
                   &kept, result.data, result.type, result.step, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw failure("cuBLAS could not multiply {} x {} by {} x {}: {}", a.size(0), a.size(1), b.size(0),
                  b.size(1), cublasGetStatusString(status));
  }
}

}  // namespace braid
