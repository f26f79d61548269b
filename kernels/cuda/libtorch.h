// All that Braid asks of LibTorch's CUDA side, for the calling thread's GPU. The tests put a simulated GPU
// here.
#pragma once

#include <c10/core/Device.h>
#include <cublas_v2.h>
#include <cuda_runtime_api.h>

namespace braid::kernels::cuda {

/// Makes a GPU the calling thread's, and gives LibTorch's name for it.
c10::Device select_device(int index);

/// The stream that LibTorch's operations run on, and a cuBLAS handle that is set to it.
cudaStream_t compute_stream();
cublasHandle_t blas_handle();

/// What the caching allocator has taken from the driver.
struct Reserved {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
  int64_t retries = 0;  ///< How often it has had to give its cache back first.
};

Reserved reserved_memory();
void cap_reserved_memory(double fraction_of_gpu);
void empty_cache();

}  // namespace braid::kernels::cuda
