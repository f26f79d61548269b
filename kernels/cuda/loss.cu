// The cross-entropy, with a block for each row. Each kernel reads the logits from memory once.
#include "kernels/cuda/threads.cuh"

namespace braid::kernels::cuda {
namespace {

// The block calls this, and all get the result.
template <int N, class T>
__device__ float log_sum_of(const T* row, int classes) {
  // Each thread's sum is relative to the largest logit that it has seen so far.
  float largest = Largest::identity;
  float sum = 0;
  for (int column = static_cast<int>(threadIdx.x) * N; column < classes;
       column += static_cast<int>(blockDim.x) * N) {
    Floats<N> values = load<N>(row + column);
    if (column + N > classes) {
      for (int i = 0; i < N; ++i) {
        values[i] = column + i < classes ? values[i] : Largest::identity;
      }
    }
    const float before = largest;
    for (const float value : values) {
      largest = Largest()(value, largest);
    }
    sum *= fast_exp(before - largest);
    for (const float value : values) {
      sum += fast_exp(value - largest);
    }
  }
  const float overall = over_block<Largest>(largest);
  return overall + std::log(over_block<Sum>(sum * fast_exp(largest - overall)));
}

// It goes from the end, which is the part of a row that was read last, and so the most likely to be cached.
template <int N, class T>
__device__ void replace_by_gradient(T* row, int classes, int64_t target, float log_sum, float factor,
                                    SoftCap cap) {
  for (int column = ((classes - 1) / N - static_cast<int>(threadIdx.x)) * N; column >= 0;
       column -= static_cast<int>(blockDim.x) * N) {
    Floats<N> values = load<N>(row + column);
    for (int i = 0; i < N; ++i) {
      values[i] = logit_gradient(values[i], log_sum, column + i == target) * factor * cap.slope_at(values[i]);
    }
    store<N>(row + column, values);
  }
}

template <class T, int N>
__global__ void cap_kernel(T* logits, SoftCap cap, int classes, int64_t stride) {
  T* row = logits + blockIdx.x * stride;
  for (int column = static_cast<int>(threadIdx.x) * N; column < classes;
       column += static_cast<int>(blockDim.x) * N) {
    Floats<N> values = load<N>(row + column);
    for (float& value : values) {
      value = cap.applied_to(value);
    }
    store<N>(row + column, values);
  }
}

template <class T, int N>
__global__ void loss_terms_kernel(float* terms, const T* logits, const int64_t* targets, int classes,
                                  int64_t stride) {
  const T* row = logits + blockIdx.x * stride;
  const float log_sum = log_sum_of<N>(row, classes);
  if (threadIdx.x != 0) {
    return;
  }
  const int64_t target = targets[blockIdx.x];
  terms[blockIdx.x] = log_sum;
  terms[gridDim.x + blockIdx.x] = target >= 0 && target < classes ? static_cast<float>(row[target]) : 0;
}

template <class T, int N>
__global__ void loss_backward_kernel(T* logits, const int64_t* targets, const float* log_sums,
                                     const double* scale, SoftCap cap, int classes, int64_t stride) {
  replace_by_gradient<N>(logits + blockIdx.x * stride, classes, targets[blockIdx.x], log_sums[blockIdx.x],
                         static_cast<float>(*scale), cap);
}

// Large blocks keep few rows in progress at once, so that the second pass finds them in the cache.
template <class T, int N>
__global__ void __launch_bounds__(largest_block)
    loss_and_gradient_kernel(float* losses, T* logits, const int64_t* targets, const double* scale,
                             SoftCap cap, int classes, int64_t stride) {
  T* row = logits + blockIdx.x * stride;
  const int64_t target = targets[blockIdx.x];
  if (target < 0) {
    for (int column = static_cast<int>(threadIdx.x) * N; column < classes;
         column += static_cast<int>(blockDim.x) * N) {
      store<N>(row + column, Floats<N>());
    }
    if (threadIdx.x == 0) {
      losses[blockIdx.x] = 0;
    }
    return;
  }
  // The barriers within the sum keep every write behind this read.
  const float picked = target < classes ? static_cast<float>(row[target]) : 0;
  const float log_sum = log_sum_of<N>(row, classes);
  if (threadIdx.x == 0) {
    losses[blockIdx.x] = log_sum - picked;
  }
  replace_by_gradient<N>(row, classes, target, log_sum, static_cast<float>(*scale), cap);
}

}  // namespace

void cap_logits(Matrix logits, SoftCap cap, cudaStream_t stream) {
  with_target(logits.type, {logits}, [&]<class T, int N>(Target<T, N> on) {
    launch(cap_kernel<T, N>, row_grid(logits.rows, logits.stride / N), stream, on.data(logits), cap,
           static_cast<int>(logits.width), logits.stride);
  });
}

void loss_terms(float* terms, Matrix logits, const int64_t* targets, cudaStream_t stream) {
  with_target(logits.type, {logits}, [&]<class T, int N>(Target<T, N> on) {
    launch(loss_terms_kernel<T, N>, row_grid(logits.rows, logits.stride / N), stream, terms, on.data(logits),
           targets, static_cast<int>(logits.width), logits.stride);
  });
}

void loss_backward(Matrix logits, const int64_t* targets, const float* log_sums, const double* scale,
                   SoftCap cap, cudaStream_t stream) {
  with_target(logits.type, {logits}, [&]<class T, int N>(Target<T, N> on) {
    launch(loss_backward_kernel<T, N>, row_grid(logits.rows, logits.stride / N), stream, on.data(logits),
           targets, log_sums, scale, cap, static_cast<int>(logits.width), logits.stride);
  });
}

void loss_and_gradient(float* losses, Matrix logits, const int64_t* targets, const double* scale, SoftCap cap,
                       cudaStream_t stream) {
  with_target(logits.type, {logits}, [&]<class T, int N>(Target<T, N> on) {
    launch(loss_and_gradient_kernel<T, N>, row_grid(logits.rows, logits.stride / N, largest_block), stream,
           losses, on.data(logits), targets, scale, cap, static_cast<int>(logits.width), logits.stride);
  });
}

}  // namespace braid::kernels::cuda
