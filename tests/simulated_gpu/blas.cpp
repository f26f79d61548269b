// cuBLAS's general product, as its manual defines it: on matrices stored by column.
#include <ATen/ops/from_blob.h>
#include <cublas_v2.h>

#include "simulated_gpu/machine.h"

namespace {

struct Stored {
  Stored(const void* data, cudaDataType_t type, int64_t rows, int64_t columns, int64_t step,
         cublasOperation_t operation) {
    constexpr std::array types = {at::kFloat, at::kHalf, at::kBFloat16};
    if (operation == CUBLAS_OP_T) {
      std::swap(rows, columns);
    }
    valid = step >= rows;
    is_aligned = rows % 8 == 0 && step % 8 == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
    matrix = at::from_blob(const_cast<void*>(data), {rows, columns}, {1, step}, types.at(type));
    bytes = {static_cast<std::byte*>(matrix.data_ptr()),
             ((columns - 1) * step + rows) * c10::elementSize(types.at(type))};
    if (operation == CUBLAS_OP_T) {
      matrix = matrix.t();
    }
  }

  bool valid;
  bool is_aligned;
  at::Tensor matrix;
  braid::simulated::Bytes bytes;
};

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "not supported";
}

cublasStatus_t cublasGemmEx(cublasHandle_t /*handle*/, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void* alpha,
                            const void* a, cudaDataType_t a_type, int a_step, const void* b,
                            cudaDataType_t b_type, int b_step, const void* beta, void* c,
                            cudaDataType_t c_type, int c_step, cublasComputeType_t /*arithmetic*/,
                            cublasGemmAlgo_t /*algorithm*/) {
  if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  const Stored left(a, a_type, m, k, a_step, a_operation);
  const Stored right(b, b_type, k, n, b_step, b_operation);
  const Stored out(c, c_type, m, n, c_step, CUBLAS_OP_N);
  if (!left.valid || !right.valid || !out.valid) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  braid::simulated::compute_on({left.bytes, right.bytes, out.bytes});
  const bool is_slow = a_type != CUDA_R_32F && std::min({m, n, k}) >= 256 &&
                       !(left.is_aligned && right.is_aligned && out.is_aligned);
  if (auto& traffic = braid::simulated::current_gpu().traffic; traffic && is_slow) {
    ++traffic->unaligned_products;
  }
  out.matrix.copy_(out.matrix.to(at::kFloat)
                       .addmm(left.matrix.to(at::kFloat), right.matrix.to(at::kFloat),
                              *static_cast<const float*>(beta), *static_cast<const float*>(alpha)));
  return CUBLAS_STATUS_SUCCESS;
}
