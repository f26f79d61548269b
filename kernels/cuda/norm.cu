// LayerNorm and RMSNorm, with a warp for each row, and the column sums that their weights' gradients are.
#include "kernels/cuda/threads.cuh"

namespace braid::cuda {
namespace {

struct NormShape {
  int64_t rows;
  int width;
  bool centered;
  float epsilon;
};

__device__ int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ int warp() { return static_cast<int>(threadIdx.x / warp_size); }
__device__ int64_t row_of_warp() { return static_cast<int64_t>(blockIdx.x) * warps_in_block + warp(); }

// Each pass after the first finds the row in the cache.
template <int N, class T>
__device__ RowStatistics statistics_of(const T* row, const NormShape& shape) {
  const auto count = static_cast<float>(shape.width);
  float sum = 0;
  for (int column = lane() * N; shape.centered && column < shape.width; column += warp_size * N) {
    for (const float value : load<N>(row + column)) sum += value;
  }
  const float mean = over_warp<Sum>(sum) / count;
  float squares = 0;
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    for (const float value : load<N>(row + column)) squares += (value - mean) * (value - mean);
  }
  return {mean, inverse_deviation(over_warp<Sum>(squares) / count, shape.epsilon)};
}

template <class T, int N>
__global__ void norm_kernel(T* y, const T* x, const T* weight, const T* bias, NormShape shape) {
  if (row_of_warp() >= shape.rows) return;
  const int64_t row = row_of_warp() * shape.width;
  const RowStatistics statistics = statistics_of<N>(x + row, shape);
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> values = load<N>(x + row + column);
    const Floats<N> gain = load<N>(weight + column);
    Floats<N> out = bias != nullptr ? load<N>(bias + column) : Floats<N>();
    for (int i = 0; i < N; ++i) out[i] += statistics.normalised(values[i]) * gain[i];
    store<N>(y + row + column, out);
  }
}

template <class T, int N>
__global__ void norm_backward_kernel(T* dx, RowStatistics* by_row, const T* dy, const T* x, const T* weight,
                                     NormShape shape) {
  if (row_of_warp() >= shape.rows) return;
  const int64_t row = row_of_warp() * shape.width;
  const RowStatistics statistics = statistics_of<N>(x + row, shape);
  if (lane() == 0) by_row[row_of_warp()] = statistics;

  float common = 0;
  float along = 0;
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> values = load<N>(x + row + column);
    const Floats<N> above = load<N>(dy + row + column);
    const Floats<N> gain = load<N>(weight + column);
    for (int i = 0; i < N; ++i) {
      common += above[i] * gain[i];
      along += above[i] * gain[i] * statistics.normalised(values[i]);
    }
  }
  common = shape.centered ? over_warp<Sum>(common) / static_cast<float>(shape.width) : 0;
  along = over_warp<Sum>(along) / static_cast<float>(shape.width);

  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> values = load<N>(x + row + column);
    const Floats<N> gain = load<N>(weight + column);
    Floats<N> out = load<N>(dy + row + column);
    for (int i = 0; i < N; ++i) {
      out[i] = statistics.input_gradient(values[i], out[i] * gain[i], common, along);
    }
    store<N>(dx + row + column, out);
  }
}

// A block takes a pack of columns for each lane, and one layer's run of the rows. Its warps take those in
// turn.
template <class T, int N>
__global__ void column_kernel(float* sums, bool accumulate, const T* terms, const T* x,
                              const RowStatistics* by_row, int64_t rows, int64_t width) {
  __shared__ std::array<Floats<warp_size * N>, warps_in_block> by_warp;
  const int64_t first_column = static_cast<int64_t>(blockIdx.x) * warp_size * N;
  const int64_t column = first_column + int64_t{N} * lane();
  const int64_t run = ceil_div(rows, gridDim.y);
  const int64_t end = column < width ? std::min(rows, (blockIdx.y + 1) * run) : 0;
  Floats<N> mine{};
  for (int64_t row = blockIdx.y * run + warp(); row < end; row += warps_in_block) {
    Floats<N> term = load<N>(terms + row * width + column);
    if (x != nullptr) {
      const RowStatistics statistics = by_row[row];
      const Floats<N> values = load<N>(x + row * width + column);
      for (int i = 0; i < N; ++i) term[i] *= statistics.normalised(values[i]);
    }
    for (int i = 0; i < N; ++i) mine[i] += term[i];
  }
  for (int i = 0; i < N; ++i) by_warp[warp()][lane() * N + i] = mine[i];
  __syncthreads();

  static_assert(warp_size * N <= block_size, "each column needs a thread");
  if (threadIdx.x >= warp_size * N || first_column + threadIdx.x >= width) return;
  float* out = sums + blockIdx.y * width + first_column + threadIdx.x;
  float total = 0;
  for (const auto& partial : by_warp) total += partial[threadIdx.x];
  *out = accumulate ? *out + total : total;
}

NormShape shape_of(const Matrix& x, const NormOptions& options) {
  return {x.rows, static_cast<int>(x.width), options.centered, static_cast<float>(options.epsilon)};
}

}  // namespace

void norm(Matrix y, Matrix x, Matrix weight, Matrix bias, const NormOptions& options, cudaStream_t stream) {
  with_target(x.type, {y, x, weight, bias}, [&]<class T, int N>(Target<T, N> on) {
    launch(norm_kernel<T, N>, {ceil_div(x.rows, warps_in_block)}, stream, on.data(y), on.data(x),
           on.data(weight), on.data(bias), shape_of(x, options));
  });
}

void norm_backward(Matrix dx, RowStatistics* statistics, Matrix dy, Matrix x, Matrix weight,
                   const NormOptions& options, cudaStream_t stream) {
  with_target(x.type, {dx, dy, x, weight}, [&]<class T, int N>(Target<T, N> on) {
    launch(norm_backward_kernel<T, N>, {ceil_div(x.rows, warps_in_block)}, stream, on.data(dx), statistics,
           on.data(dy), on.data(x), on.data(weight), shape_of(x, options));
  });
}

int64_t column_parts(Matrix terms) {
  constexpr int64_t enough_blocks = 512;
  constexpr int64_t rows_worth_a_block = 64;
  return std::clamp<int64_t>(terms.rows / rows_worth_a_block, 1,
                             ceil_div(enough_blocks, ceil_div(terms.width, block_size)));
}

void sum_columns(Matrix sums, bool accumulate, Matrix terms, Matrix x, const RowStatistics* statistics,
                 cudaStream_t stream) {
  with_target(terms.type, {terms, x}, [&]<class T, int N>(Target<T, N> on) {
    launch(column_kernel<T, N>, {ceil_div(terms.width / N, warp_size), block_size, sums.rows}, stream,
           floats(sums), accumulate, on.data(terms), on.data(x), statistics, terms.rows, terms.width);
  });
}

}  // namespace braid::cuda
