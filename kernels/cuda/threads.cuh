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

namespace braid::kernels::cuda {

inline constexpr int warp_size = 32;
inline constexpr int block_size = 256;
inline constexpr int warps_in_block = block_size / warp_size;
inline constexpr int largest_block = 1024;

/// A pack is the `N` neighbouring elements that a thread moves at once.
template <int N>
using Floats = std::array<float, N>;

template <class T, int N>
struct alignas(N == 1 ? sizeof(T) : 16) Pack {
  std::array<T, N> values;
};

template <int N, class T>
__device__ Pack<T, N> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <class T, int N>
__device__ Floats<N> widened(const Pack<T, N> pack) {
  Floats<N> floats;
  for (int i = 0; i < N; ++i) {
    floats[i] = static_cast<float>(pack.values[i]);
  }
  return floats;
}

template <int N, class T>
__device__ Floats<N> load(const T* from) {
  return widened(load_pack<N>(from));
}

template <int N, class T>
__device__ void store(T* to, const Floats<N>& floats) {
  Pack<T, N> pack;
  for (int i = 0; i < N; ++i) {
    pack.values[i] = static_cast<T>(floats[i]);
  }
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
    return matrix.stride % 8 == 0 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  });
  if (type == Precision::bf16) {
    return aligned ? body(Target<__nv_bfloat16, 8>()) : body(Target<__nv_bfloat16, 1>());
  }
  if (type == Precision::fp16) {
    return aligned ? body(Target<__half, 8>()) : body(Target<__half, 1>());
  }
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
inline Grid row_grid(int64_t rows, int64_t packs, int64_t most_threads = block_size) {
  return {rows, std::min(round_up(packs, warp_size), most_threads)};
}

__device__ inline int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / warp_size); }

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

/// Likewise for the block, and for several values at once.
template <class Combine, size_t Count>
__device__ std::array<float, Count> over_block(std::array<float, Count> values) {
  __shared__ std::array<std::array<float, Count>, largest_block / warp_size> by_warp;
  for (float& value : values) {
    value = over_warp<Combine>(value);
  }
  __syncthreads();  // An earlier call's readers must have finished.
  if (lane() == 0) {
    by_warp[warp()] = values;
  }
  __syncthreads();
  const int warps = static_cast<int>(blockDim.x) / warp_size;
  if (warps > warps_in_block) {
    for (size_t i = 0; i < Count; ++i) {
      values[i] = over_warp<Combine>(lane() < warps ? by_warp[lane()][i] : Combine::identity);
    }
    return values;
  }
  values = by_warp[0];
  for (int other = 1; other < warps; ++other) {
    for (size_t i = 0; i < Count; ++i) {
      values[i] = Combine()(values[i], by_warp[other][i]);
    }
  }
  return values;
}

template <class Combine>
__device__ float over_block(float value) {
  return over_block<Combine>(Floats<1>{value})[0];
}

}  // namespace braid::kernels::cuda
