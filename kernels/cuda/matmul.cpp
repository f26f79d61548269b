#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/libtorch.h"
#include "support/error.h"
#include "support/range.h"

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

void multiply(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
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

Tensor padded(const Tensor& matrix, int64_t rows, int64_t columns) {
  if (matrix.size(0) == rows && matrix.size(1) == columns) return matrix;
  if (!matrix.is_contiguous()) return padded(matrix.t(), columns, rows).t();
  return at::constant_pad_nd(matrix, {0, columns - matrix.size(1), 0, rows - matrix.size(0)});
}

}  // namespace

void CudaKernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                         const MatmulOptions& options) const {
  if (!repays_padding(a, a.size(0), a.size(1), b.size(1))) return multiply(out, a, b, options);
  const int64_t m = round_up(a.size(0), a.is_contiguous() ? 1 : granule);
  const int64_t k = round_up(a.size(1), a.is_contiguous() || !b.is_contiguous() ? granule : 1);
  const int64_t n = round_up(b.size(1), granule);
  if (m == out.size(0) && n == out.size(1)) return multiply(out, padded(a, m, k), padded(b, k, n), options);

  const Tensor whole = at::empty({m, n}, out.options());
  const Tensor bias = options.bias.defined() ? padded(options.bias.unsqueeze(0), 1, n).squeeze(0) : Tensor();
  multiply(whole, padded(a, m, k), padded(b, k, n), {.bias = bias});
  const Tensor wanted = whole.narrow(0, 0, out.size(0)).narrow(1, 0, out.size(1));
  options.accumulate ? out.add_(wanted) : out.copy_(wanted);
}

// The weight's gradient takes the most: copies of the input and of the output's gradient, and itself in fp32.
}  // namespace braid
