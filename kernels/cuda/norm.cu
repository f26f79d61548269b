// LayerNorm and RMSNorm, each fused with the residual sum beside it, and RMSNorm of attention's heads.
#include "kernels/cuda/threads.cuh"

namespace braid::kernels::cuda {
namespace {

struct NormShape {
  int64_t rows;
  int width;
  bool centered;
  float epsilon;
  float weight_offset;
};

template <class T, int N>
__device__ Floats<N> gains_of(const Pack<T, N> weights, const NormShape& shape) {
  Floats<N> gains = widened(weights);
  for (float& gain : gains) {
    gain += shape.weight_offset;
  }
  return gains;
}

// Each pass after the first finds the row in the cache.
template <int N, class T>
__device__ RowStatistics statistics_of(const T* row, const NormShape& shape) {
  const auto count = static_cast<float>(shape.width);
  float sum = 0;
  for (int column = lane() * N; shape.centered && column < shape.width; column += warp_size * N) {
    for (const float value : load<N>(row + column)) {
      sum += value;
    }
  }
  const float mean = over_warp<Sum>(sum) / count;
  float squares = 0;
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    for (const float value : load<N>(row + column)) {
      squares += (value - mean) * (value - mean);
    }
  }
  return {mean, inverse_deviation(over_warp<Sum>(squares) / count, shape.epsilon)};
}

// A warp takes a row. Each lane reads back only the part of the sum that it has written.
template <class T, int N>
__global__ void norm_kernel(T* y, T* sum, const T* x, const T* residual, const T* weight, const T* bias,
                            NormShape shape, MaskedRows rows) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * warps_in_block + warp();
  if (index >= shape.rows) {
    return;
  }
  const int64_t row = index * shape.width;
  if (sum != nullptr) {
    const auto kept = rows.mask.row<float>(index / rows.positions, 0, index % rows.positions);
    for (int column = lane() * N; column < shape.width; column += warp_size * N) {
      const Floats<N> values = load<N>(x + row + column);
      Floats<N> sums = load<N>(residual + row + column);
      for (int i = 0; i < N; ++i) {
        sums[i] += values[i] * (kept.threshold > 0 ? kept[column + i] : 1.0F);
      }
      store<N>(sum + row + column, sums);
    }
  }
  const T* input = (sum != nullptr ? sum : x) + row;
  const RowStatistics statistics = statistics_of<N>(input, shape);
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> values = load<N>(input + column);
    const Floats<N> gain = gains_of(load_pack<N>(weight + column), shape);
    Floats<N> out = bias != nullptr ? load<N>(bias + column) : Floats<N>();
    for (int i = 0; i < N; ++i) {
      out[i] += statistics.normalised(values[i]) * gain[i];
    }
    store<N>(y + row + column, out);
  }
}

constexpr int backward_block = 512;

// One pack of a row's operands. They are widened only for use, which halves their registers.
template <class T, int N>
struct NormOperands {
  Pack<T, N> x, dy, gain, residual;
};

template <int N>
struct NormSums {
  Floats<N> weight, bias;
};

// The block calls this on one row. `for_each_pack` calls a function on each of this thread's packs of
// operands. `for_each_summed` also passes it the pack's column, and its sums to add to.
template <int N, class T, class Reading, class Summing>
__device__ void row_backward(T* dx, const NormShape& shape, const Reading& for_each_pack,
                             const Summing& for_each_summed) {
  const auto count = static_cast<float>(shape.width);
  float mean = 0;
  if (shape.centered) {
    for_each_pack([&](const NormOperands<T, N>& pack) {
      for (const float value : widened(pack.x)) {
        mean += value;
      }
    });
    mean = over_block<Sum>(mean) / count;
  }
  Floats<3> totals{};
  for_each_pack([&](const NormOperands<T, N>& pack) {
    const Floats<N> x = widened(pack.x);
    const Floats<N> dy = widened(pack.dy);
    const Floats<N> gain = gains_of(pack.gain, shape);
    for (int i = 0; i < N; ++i) {
      totals[0] += (x[i] - mean) * (x[i] - mean);
      totals[1] += dy[i] * gain[i];
      totals[2] += dy[i] * gain[i] * (x[i] - mean);
    }
  });
  totals = over_block<Sum>(totals);
  const RowStatistics statistics{mean, inverse_deviation(totals[0] / count, shape.epsilon)};
  const float common = shape.centered ? totals[1] / count : 0;
  const float along = totals[2] * statistics.inverse / count;

  for_each_summed([&](int column, const NormOperands<T, N>& pack, NormSums<N>& sums) {
    const Floats<N> x = widened(pack.x);
    const Floats<N> dy = widened(pack.dy);
    const Floats<N> gain = gains_of(pack.gain, shape);
    Floats<N> out = widened(pack.residual);
    for (int i = 0; i < N; ++i) {
      sums.weight[i] += dy[i] * statistics.normalised(x[i]);
      sums.bias[i] += dy[i];
      out[i] += statistics.input_gradient(x[i], dy[i] * gain[i], common, along);
    }
    store<N>(dx + column, out);
  });
}

// A block takes a row at a time, so each thread always has the same columns, and can sum them. It keeps its
// first pack and that pack's sums in registers. A row so wide that a thread has more goes through the cache.
template <class T, int N>
__global__ void __launch_bounds__(backward_block)
    norm_backward_kernel(T* dx, float* parts, const T* dy, const T* x, const T* weight, const T* residual,
                         NormShape shape) {
  const int width = shape.width;
  const int first = static_cast<int>(threadIdx.x) * N;
  const int step = static_cast<int>(blockDim.x) * N;
  float* part = parts + int64_t{2} * blockIdx.x * width;
  const auto put = [&](int column, const NormSums<N>& sums) {
    store<N>(part + column, sums.weight);
    store<N>(part + width + column, sums.bias);
  };
  NormSums<N> held_sums{};
  for (int column = first + step; column < width; column += step) {
    put(column, held_sums);
  }

  for (int64_t index = blockIdx.x; index < shape.rows; index += gridDim.x) {
    const int64_t row = index * width;
    const auto read = [&](int column) -> NormOperands<T, N> {
      return {load_pack<N>(x + row + column), load_pack<N>(dy + row + column), load_pack<N>(weight + column),
              residual != nullptr ? load_pack<N>(residual + row + column) : Pack<T, N>{}};
    };
    const NormOperands<T, N> held = read(first < width ? first : 0);
    const auto for_each_pack = [&](const auto& body) {
      if (first < width) {
        body(held);
      }
      for (int column = first + step; column < width; column += step) {
        body(read(column));
      }
    };
    const auto for_each_summed = [&](const auto& body) {
      if (first < width) {
        body(first, held, held_sums);
      }
      for (int column = first + step; column < width; column += step) {
        NormSums<N> sums{load<N>(part + column), load<N>(part + width + column)};
        body(column, read(column), sums);
        put(column, sums);
      }
    };
    row_backward<N>(dx + row, shape, for_each_pack, for_each_summed);
  }
  if (first < width) {
    put(first, held_sums);
  }
}

// In the norms of heads, a row of `NormShape` is one head, and a warp takes one at a time.
template <class T>
struct HeadGains {
  const T* query;
  const T* key;
  int heads;
  int kv_heads;

  // 0 for a query head, 1 for a key head and 2 for a value head.
  __device__ int kind_of(int64_t row) const {
    const auto head = static_cast<int>(row % (heads + 2 * kv_heads));
    return head < heads ? 0 : 1 + (head - heads) / kv_heads;
  }
};

template <int N, class T>
__device__ void copy_head(T* to, const T* from, int width) {
  for (int column = lane() * N; column < width; column += warp_size * N) {
    *reinterpret_cast<Pack<T, N>*>(to + column) = load_pack<N>(from + column);
  }
}

template <class T, int N>
__global__ void norm_heads_kernel(T* y, const T* x, HeadGains<T> gains, NormShape shape) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * warps_in_block + warp();
  if (index >= shape.rows) {
    return;
  }
  const int64_t row = index * shape.width;
  const int kind = gains.kind_of(index);
  if (kind == 2) {
    copy_head<N>(y + row, x + row, shape.width);
    return;
  }
  const T* weight = kind == 0 ? gains.query : gains.key;
  const RowStatistics statistics = statistics_of<N>(x + row, shape);
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> gain = gains_of(load_pack<N>(weight + column), shape);
    Floats<N> values = load<N>(x + row + column);
    for (int i = 0; i < N; ++i) {
      values[i] = statistics.normalised(values[i]) * gain[i];
    }
    store<N>(y + row + column, values);
  }
}

// The warp calls this on one head. Each lane always has the same columns of `sums`.
template <int N, class T>
__device__ void head_backward(T* dx, float* sums, const T* dy, const T* x, const T* weight,
                              const NormShape& shape) {
  const RowStatistics statistics = statistics_of<N>(x, shape);
  float along = 0;
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> gain = gains_of(load_pack<N>(weight + column), shape);
    const Floats<N> values = load<N>(x + column);
    const Floats<N> above = load<N>(dy + column);
    for (int i = 0; i < N; ++i) {
      along += above[i] * gain[i] * statistics.normalised(values[i]);
    }
  }
  along = over_warp<Sum>(along) / static_cast<float>(shape.width);
  for (int column = lane() * N; column < shape.width; column += warp_size * N) {
    const Floats<N> gain = gains_of(load_pack<N>(weight + column), shape);
    const Floats<N> above = load<N>(dy + column);
    Floats<N> values = load<N>(x + column);
    Floats<N> totals = load<N>(sums + column);
    for (int i = 0; i < N; ++i) {
      totals[i] += above[i] * statistics.normalised(values[i]);
      values[i] = statistics.input_gradient(values[i], above[i] * gain[i], 0, along);
    }
    store<N>(sums + column, totals);
    store<N>(dx + column, values);
  }
}

// Each warp has a row of `parts`.
template <class T, int N>
__global__ void norm_heads_backward_kernel(T* dx, float* parts, const T* dy, const T* x, HeadGains<T> gains,
                                           NormShape shape) {
  const int64_t part = static_cast<int64_t>(blockIdx.x) * warps_in_block + warp();
  for (int64_t index = part; index < shape.rows; index += int64_t{warps_in_block} * gridDim.x) {
    const int64_t row = index * shape.width;
    const int kind = gains.kind_of(index);
    if (kind == 2) {
      copy_head<N>(dx + row, dy + row, shape.width);
    } else {
      head_backward<N>(dx + row, parts + (2 * part + kind) * shape.width, dy + row, x + row,
                       kind == 0 ? gains.query : gains.key, shape);
    }
  }
}

template <class T, int N>
HeadGains<T> head_gains(const HeadWeights& weights, Target<T, N> on) {
  return {on.data(weights.query), on.data(weights.key), static_cast<int>(weights.heads),
          static_cast<int>(weights.kv_heads)};
}

Matrix head_rows(Matrix qkv, const HeadWeights& weights) {
  qkv.rows *= weights.heads + 2 * weights.kv_heads;
  qkv.width = qkv.stride = weights.query.width;
  return qkv;
}

NormShape shape_of(const Matrix& x, const NormOptions& options) {
  return {x.rows, static_cast<int>(x.width), options.centered, static_cast<float>(options.epsilon),
          static_cast<float>(options.weight_offset)};
}

}  // namespace

void norm(Matrix y, const NormInput& input, Matrix weight, Matrix bias, const NormOptions& options,
          cudaStream_t stream) {
  const Matrix& x = input.x;
  with_target(x.type, {y, x, input.residual, input.sum, weight, bias}, [&]<class T, int N>(Target<T, N> on) {
    launch(norm_kernel<T, N>, {ceil_div(x.rows, warps_in_block)}, stream, on.data(y), on.data(input.sum),
           on.data(x), on.data(input.residual), on.data(weight), on.data(bias), shape_of(x, options),
           input.rows);
  });
}

// It must not depend on the GPU, as the order of the sums follows from it.
int64_t norm_parts(Matrix x) {
  // As many blocks as an H100 runs at once, given this kernel's registers.
  constexpr int64_t multiprocessors = 132;
  constexpr int64_t threads_on_each = 640;
  constexpr int64_t rows_worth_a_block = 16;
  const int64_t threads = row_grid(1, ceil_div(x.width, 8), backward_block).threads;
  return std::clamp<int64_t>(x.rows / rows_worth_a_block, 1, multiprocessors * (threads_on_each / threads));
}

void norm_backward(Matrix dx, Matrix parts, Matrix dy, Matrix x, Matrix weight, Matrix residual,
                   const NormOptions& options, cudaStream_t stream) {
  with_target(x.type, {dx, parts, dy, x, weight, residual}, [&]<class T, int N>(Target<T, N> on) {
    launch(norm_backward_kernel<T, N>, row_grid(parts.rows, x.width / N, backward_block), stream, on.data(dx),
           floats(parts), on.data(dy), on.data(x), on.data(weight), on.data(residual), shape_of(x, options));
  });
}

void norm_heads(Matrix y, Matrix qkv, const HeadWeights& weights, const NormOptions& options,
                cudaStream_t stream) {
  const Matrix x = head_rows(qkv, weights);
  with_target(x.type, {y, x, weights.query, weights.key}, [&]<class T, int N>(Target<T, N> on) {
    launch(norm_heads_kernel<T, N>, {ceil_div(x.rows, warps_in_block)}, stream, on.data(y), on.data(x),
           head_gains(weights, on), shape_of(x, options));
  });
}

// Like `norm_parts`, it must not depend on the GPU.
int64_t head_norm_parts(Matrix qkv, const HeadWeights& weights) {
  constexpr int64_t enough_blocks = 512;
  constexpr int64_t heads_worth_a_block = int64_t{16} * warps_in_block;
  return warps_in_block *
         std::clamp<int64_t>(head_rows(qkv, weights).rows / heads_worth_a_block, 1, enough_blocks);
}

void norm_heads_backward(Matrix dx, Matrix parts, Matrix dy, Matrix qkv, const HeadWeights& weights,
                         const NormOptions& options, cudaStream_t stream) {
  const Matrix x = head_rows(qkv, weights);
  with_target(x.type, {dx, parts, dy, x, weights.query, weights.key}, [&]<class T, int N>(Target<T, N> on) {
    launch(norm_heads_backward_kernel<T, N>, {parts.rows / warps_in_block}, stream, on.data(dx),
           floats(parts), on.data(dy), on.data(x), head_gains(weights, on), shape_of(x, options));
  });
}

}  // namespace braid::kernels::cuda
