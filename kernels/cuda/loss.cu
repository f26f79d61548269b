// The cross-entropy of one part of a vocabulary, with a block for each row. Each kernel reads the logits
// once.
#include "kernels/cuda/threads.cuh"

namespace braid::cuda {
namespace {

template <class T, int N>
__global__ void loss_terms_kernel(float* terms, const T* logits, const int64_t* targets, int64_t classes) {
  const T* row = logits + blockIdx.x * classes;
  // Each thread's sum is relative to the largest logit that it has seen so far.
  float largest = Largest::identity;
  float sum = 0;
  for (int64_t column = int64_t{N} * threadIdx.x; column < classes; column += int64_t{N} * blockDim.x) {
    const Floats<N> values = load<N>(row + column);
    const float before = largest;
    for (const float value : values) largest = Largest()(value, largest);
    sum *= fast_exp(before - largest);
    for (const float value : values) sum += fast_exp(value - largest);
  }
  const float overall = over_block<Largest>(largest);
  sum = over_block<Sum>(sum * fast_exp(largest - overall));
  if (threadIdx.x != 0) return;
  const int64_t target = targets[blockIdx.x];
  terms[blockIdx.x] = overall + std::log(sum);
  terms[gridDim.x + blockIdx.x] = target >= 0 && target < classes ? static_cast<float>(row[target]) : 0;
}

template <class T, int N>
__global__ void loss_backward_kernel(T* logits, const int64_t* targets, const float* log_sums,
                                     const double* scale, int64_t classes) {
  T* row = logits + blockIdx.x * classes;
  const int64_t target = targets[blockIdx.x];
  const float log_sum = log_sums[blockIdx.x];
  const auto factor = static_cast<float>(*scale);
  for (int64_t column = int64_t{N} * threadIdx.x; column < classes; column += int64_t{N} * blockDim.x) {
    Floats<N> values = load<N>(row + column);
    for (int i = 0; i < N; ++i) values[i] = logit_gradient(values[i], log_sum, column + i == target) * factor;
    store<N>(row + column, values);
  }
}

}  // namespace

void loss_terms(float* terms, Matrix logits, const int64_t* targets, cudaStream_t stream) {
  with_target(logits.type, {logits}, [&]<class T, int N>(Target<T, N> on) {
    launch(loss_terms_kernel<T, N>, row_grid(logits.rows, logits.width / N), stream, terms, on.data(logits),
           targets, logits.width);
  });
}

void loss_backward(Matrix logits, const int64_t* targets, const float* log_sums, const double* scale,
                   cudaStream_t stream) {
  with_target(logits.type, {logits}, [&]<class T, int N>(Target<T, N> on) {
    launch(loss_backward_kernel<T, N>, row_grid(logits.rows, logits.width / N), stream, on.data(logits),
           targets, log_sums, scale, logits.width);
  });
}

}  // namespace braid::cuda
