// The part of the CUDA language that Braid's kernels use, so that a C++ compiler can build them.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <initializer_list>
#include <type_traits>

#define __global__
#define __device__
#define __launch_bounds__(threads)
// A host thread runs one block at a time.
#define __shared__ static thread_local

struct dim3 {
  constexpr dim3(unsigned across = 1, unsigned down = 1) : x(across), y(down) {}
  unsigned x;
  unsigned y;
};

inline thread_local dim3 gridDim, blockDim, blockIdx, threadIdx;

void __syncthreads();
float __shfl_xor_sync(unsigned channels, float value, int distance);
inline void atomicAdd(double* sum, double term) { *sum += term; }

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

cudaError_t run_grid(const cudaLaunchConfig_t& config, std::initializer_list<const void*> pointers,
                     const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const auto pointer_in = []<class T>(const T& argument) -> const void* {
    if constexpr (std::is_pointer_v<T>) {
      return argument;
    }
    return nullptr;
  };
  return run_grid(*config, {pointer_in(arguments)...}, [&] { kernel(arguments...); });
}
