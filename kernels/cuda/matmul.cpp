#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/libtorch.h"
#include "support/error.h"
#include "support/range.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// LibTorch leaves the stride of a dimension of size one arbitrary.
bool is_by_rows(const Tensor& matrix) {
  return matrix.size(1) == 1 ||
         (matrix.stride(1) == 1 && (matrix.size(0) == 1 || matrix.stride(0) >= matrix.size(1)));
}

// From one stored row or column to the next.
int64_t step_of(const Tensor& matrix) {
  if (is_by_rows(matrix)) {
    return matrix.size(0) == 1 ? matrix.size(1) : matrix.stride(0);
  }
  TORCH_CHECK(matrix.size(0) == 1 || matrix.stride(0) == 1, "a matrix has gaps within its rows and columns");
  return matrix.stride(1);
}

// cuBLAS reads matrices by column, so it sees one that is stored by rows as its transpose.
struct Operand {
  explicit Operand(const Tensor& matrix)
      : data(matrix.data_ptr()),
        type(matrix.scalar_type() == at::kFloat  ? CUDA_R_32F
             : matrix.scalar_type() == at::kHalf ? CUDA_R_16F
                                                 : CUDA_R_16BF),
        operation(is_by_rows(matrix) ? CUBLAS_OP_N : CUBLAS_OP_T),
        step(c10::checked_convert<int>(step_of(matrix), "int")) {}

  void* data;
  cudaDataType_t type;
  cublasOperation_t operation;
  int step;
};

// cuBLAS reaches outside one column of logits that spans more than 2^31 elements.
bool spans_too_far(const Tensor& matrix) {
  return (matrix.size(is_by_rows(matrix) ? 0 : 1) - 1) * step_of(matrix) >= INT32_MAX;
}

void multiply(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  if (spans_too_far(a) && !is_by_rows(a)) {
    multiply(out, a.chunk(2, 1)[0], b.chunk(2)[0], options);
    return multiply(out, a.chunk(2, 1)[1], b.chunk(2)[1], {.accumulate = true});
  }
  if (spans_too_far(a) || spans_too_far(out)) {
    multiply(out.chunk(2)[0], a.chunk(2)[0], b, options);
    return multiply(out.chunk(2)[1], a.chunk(2)[1], b, options);
  }
  if (options.bias.defined()) {
    TORCH_CHECK(!options.accumulate, "a product with a bias replaces its output");
    // Given a vector, LibTorch has cuBLASLt add it in the product's last pass, and chooses the algorithm.
    // That takes a contiguous output.
    if (!out.is_contiguous()) {
      return multiply(out.copy_(options.bias), a, b, {.accumulate = true});
    }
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

// Every stored row starts on a granule. If some end within one, as those of logits do, the product is cut in
// two: all the whole granules, and the few elements that are left.
void multiply_in_place(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  constexpr int64_t granule = GpuFootprint::granule;
  const auto cut = [](const Tensor& x, int axis) {
    return x.split_with_sizes({x.size(axis) / granule * granule, x.size(axis) % granule}, axis);
  };
  if (out.size(1) % granule != 0) {
    for (const int part : {0, 1}) {
      multiply(cut(out, 1)[part], a, cut(b, 1)[part],
               {options.bias.defined() ? cut(options.bias, 0)[part] : Tensor(), options.accumulate});
    }
  } else if (!is_by_rows(a) && a.size(0) % granule != 0) {
    for (const int part : {0, 1}) {
      multiply(cut(out, 0)[part], cut(a, 0)[part], b, options);
    }
  } else if (is_by_rows(a) && a.size(1) % granule != 0) {
    // The small part comes first, so that a narrow output rounds the large one only once.
    multiply(out, cut(a, 1)[1], cut(b, 0)[1], options);
    multiply(out, cut(a, 1)[0], cut(b, 0)[0], {.accumulate = true});
  } else {
    multiply(out, a, b, options);
  }
}

Tensor padded(const Tensor& matrix, int64_t rows, int64_t columns) {
  if (matrix.size(0) == rows && matrix.size(1) == columns) {
    return matrix;
  }
  if (!is_by_rows(matrix)) {
    return padded(matrix.t(), columns, rows).t();
  }
  return at::constant_pad_nd(matrix, {0, columns - matrix.size(1), 0, rows - matrix.size(0)});
}

void multiply_padded_copies(const Tensor& out, const Tensor& a, const Tensor& b,
                            const MatmulOptions& options) {
  constexpr int64_t granule = GpuFootprint::granule;
  const int64_t m = round_up(a.size(0), is_by_rows(a) ? 1 : granule);
  const int64_t k = round_up(a.size(1), is_by_rows(a) || !is_by_rows(b) ? granule : 1);
  const int64_t n = round_up(b.size(1), granule);
  if (m == out.size(0) && n == out.size(1)) {
    return multiply(out, padded(a, m, k), padded(b, k, n), options);
  }

  const Tensor whole = at::empty({m, n}, out.options());
  const Tensor bias = options.bias.defined() ? padded(options.bias.unsqueeze(0), 1, n).squeeze(0) : Tensor();
  multiply(whole, padded(a, m, k), padded(b, k, n), {.bias = bias});
  const Tensor wanted = whole.narrow(0, 0, out.size(0)).narrow(1, 0, out.size(1));
  if (options.accumulate) {
    out.add_(wanted);
  } else {
    out.copy_(wanted);
  }
}

}  // namespace

void CudaKernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                         const MatmulOptions& options) const {
  if (!repays_alignment(a, a.size(0), a.size(1), b.size(1))) {
    return multiply(out, a, b, options);
  }
  const bool is_aligned =
      step_of(out) % granule == 0 && step_of(a) % granule == 0 && step_of(b) % granule == 0;
  (is_aligned ? multiply_in_place : multiply_padded_copies)(out, a, b, options);
}

}  // namespace braid::kernels
