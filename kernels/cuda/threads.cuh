// What all the CUDA kernels are built from: launches, wide loads and stores, and reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <initializer_list>

#include "kernels/cuda/launchers.h"
#include "kernels/cuda/streams.h"
#include "support/range.h"

namespace braid::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;
inline constexpr int warps_in_block = block_size / warp_size;

/// A pack is the `N` neighbouring elements that a thread moves at once.
template <int N>
using Floats = std::array<float, N>;

template <class T, int N>
struct alignas(N == 1 ? sizeof(T) : 16) Pack {
  std::array<T, N> values;
};

template <int N, class T>
__device__ Floats<N> load(const T* from) {
  const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(from);
  Floats<N> floats;
  for (int i = 0; i < N; ++i) floats[i] = static_cast<float>(pack.values[i]);
  return floats;
}

template <int N, class T>
__device__ void store(T* to, const Floats<N>& floats) {
  Pack<T, N> pack;
  for (int i = 0; i < N; ++i) pack.values[i] = static_cast<T>(floats[i]);
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

/// What a kernel is compiled for: its element type, and the elements in a pack.
template <class T, int N>
struct Target {
  static T* data(const Matrix& matrix) { return static_cast<T*>(matrix.data); }
};

inline float* floats(const Matrix& matrix) { return static_cast<float*>(matrix.data); }

/// Calls `body(target)` for elements of `type`. Packs have eight elements if every row of every one of
/// `matrices` starts on a 16-byte boundary, and otherwise one.
template <class Body>
void with_target(Precision type, std::initializer_list<Matrix> matrices, const Body& body) {
  const bool aligned = std::all_of(matrices.begin(), matrices.end(), [](const Matrix& matrix) {
    return matrix.width % 8 == 0 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  });
  if (type == Precision::bf16) {
    return aligned ? body(Target<__nv_bfloat16, 8>()) : body(Target<__nv_bfloat16, 1>());
  }
  if (type == Precision::fp16) return aligned ? body(Target<__half, 8>()) : body(Target<__half, 1>());
  return aligned ? body(Target<float, 8>()) : body(Target<float, 1>());
}

struct Grid {
  int64_t blocks = 1;
  int64_t threads = block_size;
  int64_t layers = 1;  ///< The grid's second dimension.
};

/// Threads that stride over `packs` packs, from `first_element` by `element_stride`.
inline Grid flat_grid(int64_t packs, int64_t most_blocks = 1 << 16) {
  return {std::min(ceil_div(packs, block_size), most_blocks)};
}

template <int N>
__device__ int64_t first_element() {
  return (static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x) * N;
}

template <int N>
__device__ int64_t element_stride() {
  return static_cast<int64_t>(gridDim.x) * blockDim.x * N;
}

/// A block of whole warps for each row.
inline Grid row_grid(int64_t rows, int64_t packs) {
  return {rows, std::min<int64_t>(round_up(packs, warp_size), block_size)};
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream, Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.layers));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "start a kernel");
}

struct Sum {
  static constexpr float identity = 0;
  constexpr float operator()(float a, float b) const { return a + b; }
};

struct Largest {
  static constexpr float identity = std::numeric_limits<float>::lowest();
  constexpr float operator()(float a, float b) const { return a > b ? a : b; }
};

/// All the threads of the warp call this, and all get the result.
template <class Combine>
__device__ float over_warp(float value) {
  for (int distance = warp_size / 2; distance > 0; distance /= 2) {
    value = Combine()(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
  }
  return value;
}

/// Likewise for the block.
template <class Combine>
__device__ float over_block(float value) {
  __shared__ Floats<warps_in_block> by_warp;
  value = over_warp<Combine>(value);
  __syncthreads();  // An earlier call's readers must have finished.
  if (threadIdx.x % warp_size == 0) by_warp[threadIdx.x / warp_size] = value;
  __syncthreads();
  float result = Combine::identity;
  for (unsigned warp = 0; warp < blockDim.x / warp_size; ++warp) result = Combine()(result, by_warp[warp]);
  return result;
}

}  // namespace braid::cuda
