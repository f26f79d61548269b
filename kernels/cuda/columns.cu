// Column sums, which the gradients of biases are. Each is added up in the same order in every run.
#include "kernels/cuda/threads.cuh"

namespace braid::kernels::cuda {
namespace {

// A block takes a pack of columns for each lane, and one part of the rows, which its warps take in turn.
// `term` gives the pack at an offset.
template <int N, class Term>
__device__ void sum_part(float* parts, const Matrix& shape, const Term& term) {
  __shared__ std::array<Floats<warp_size * N>, warps_in_block> by_warp;
  const int64_t first_column = static_cast<int64_t>(blockIdx.x) * warp_size * N;
  const int64_t column = first_column + int64_t{N} * lane();
  const int64_t run = ceil_div(shape.rows, gridDim.y);
  const int64_t end = column < shape.width ? std::min(shape.rows, (blockIdx.y + 1) * run) : 0;
  Floats<N> mine{};
  for (int64_t row = blockIdx.y * run + warp(); row < end; row += warps_in_block) {
    const Floats<N> values = term(row * shape.stride + column);
    for (int i = 0; i < N; ++i) {
      mine[i] += values[i];
    }
  }
  for (int i = 0; i < N; ++i) {
    by_warp[warp()][lane() * N + i] = mine[i];
  }
  __syncthreads();

  static_assert(warp_size * N <= block_size, "each column needs a thread");
  if (threadIdx.x >= warp_size * N || first_column + threadIdx.x >= shape.width) {
    return;
  }
  float total = 0;
  for (const auto& partial : by_warp) {
    total += partial[threadIdx.x];
  }
  parts[blockIdx.y * shape.width + first_column + threadIdx.x] = total;
}

template <class T, int N>
__global__ void column_kernel(float* parts, const T* terms, Matrix shape) {
  sum_part<N>(parts, shape, [=](int64_t at) { return load<N>(terms + at); });
}

template <class T, int N, GeluForm Form>
__global__ void gelu_column_kernel(T* dx, float* parts, const T* dy, const T* x, Matrix shape) {
  sum_part<N>(parts, shape, [=](int64_t at) {
    const Floats<N> values = load<N>(x + at);
    Floats<N> gradients = load<N>(dy + at);
    for (int i = 0; i < N; ++i) {
      gradients[i] *= gelu_slope<Form>(values[i]);
    }
    store<N>(dx + at, gradients);
    return gradients;
  });
}

// A block takes a column for each lane, and its warps take the parts in turn.
__global__ void __launch_bounds__(largest_block)
    add_parts_kernel(float* sums, float* more_sums, const float* parts, Matrix shape, int64_t width) {
  __shared__ std::array<Floats<warp_size>, largest_block / warp_size> by_warp;
  const int warps = static_cast<int>(blockDim.x) / warp_size;
  const int64_t column = static_cast<int64_t>(blockIdx.x) * warp_size + lane();
  float total = 0;
  for (int64_t part = warp(); column < width && part < shape.rows; part += warps) {
    total += parts[part * shape.stride + blockIdx.y * width + column];
  }
  by_warp[warp()][lane()] = total;
  __syncthreads();

  if (warp() != 0 || column >= width) {
    return;
  }
  for (int other = 1; other < warps; ++other) {
    total += by_warp[other][lane()];
  }
  (blockIdx.y == 0 ? sums : more_sums)[column] += total;
}

Grid column_grid(const Matrix& parts, int64_t pack) {
  return {.blocks = ceil_div(parts.width, warp_size * pack), .layers = parts.rows};
}

}  // namespace

int64_t column_parts(Matrix terms) {
  constexpr int64_t enough_blocks = 2048;
  constexpr int64_t rows_worth_a_block = 128;
  return std::clamp<int64_t>(terms.rows / rows_worth_a_block, 1,
                             ceil_div(enough_blocks, ceil_div(terms.width, block_size)));
}

void sum_columns(Matrix parts, Matrix terms, cudaStream_t stream) {
  with_target(terms.type, {terms}, [&]<class T, int N>(Target<T, N> on) {
    launch(column_kernel<T, N>, column_grid(parts, N), stream, floats(parts), on.data(terms), terms);
  });
}

void gelu_backward_with_sums(Matrix dx, Matrix parts, Matrix dy, Matrix x, GeluForm form,
                             cudaStream_t stream) {
  with_target(x.type, {dx, dy, x}, [&]<class T, int N>(Target<T, N> on) {
    launch(form == GeluForm::erf ? &gelu_column_kernel<T, N, GeluForm::erf>
                                 : &gelu_column_kernel<T, N, GeluForm::tanh>,
           column_grid(parts, N), stream, on.data(dx), floats(parts), on.data(dy), on.data(x), x);
  });
}

void add_parts(Matrix sums, Matrix more_sums, Matrix parts, cudaStream_t stream) {
  const Grid grid{.blocks = ceil_div(sums.width, warp_size),
                  .threads = std::min<int64_t>(parts.rows * warp_size, largest_block),
                  .layers = more_sums.data != nullptr ? 2 : 1};
  launch(add_parts_kernel, grid, stream, floats(sums), floats(more_sums), floats(parts), parts, sums.width);
}

}  // namespace braid::kernels::cuda
