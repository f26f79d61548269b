// The optimizer step: clipping, decay, moments, update and cast in one pass over memory.
#include "kernels/cuda/threads.cuh"

namespace braid::kernels::cuda {
namespace {

template <class T, int N>
__global__ void squares_kernel(double* sum, const T* x, int64_t count) {
  float squares = 0;
  for (int64_t at = first_element<N>(); at < count; at += element_stride<N>()) {
    for (const float value : load<N>(x + at)) {
      squares += value * value;
    }
  }
  squares = over_block<Sum>(squares);
  if (threadIdx.x == 0) {
    atomicAdd(sum, static_cast<double>(squares));
  }
}

template <class T, int N, int Moments>
__global__ void update_kernel(float* master, const float* gradient, float* first, float* second, T* working,
                              int64_t count, UpdateRule<float> rule) {
  for (int64_t at = first_element<N>(); at < count; at += element_stride<N>()) {
    const Floats<N> gradients = load<N>(gradient + at);
    Floats<N> weights = load<N>(master + at);
    Floats<N> firsts = Moments >= 1 ? load<N>(first + at) : Floats<N>();
    Floats<N> seconds = Moments == 2 ? load<N>(second + at) : Floats<N>();
    for (int i = 0; i < N; ++i) {
      weights[i] = updated_weight<Moments>(rule, weights[i], gradients[i], &firsts[i], &seconds[i]);
    }
    store<N>(master + at, weights);
    if constexpr (Moments >= 1) {
      store<N>(first + at, firsts);
    }
    if constexpr (Moments == 2) {
      store<N>(second + at, seconds);
    }
    if (working != nullptr) {
      store<N>(working + at, weights);
    }
  }
}

}  // namespace

void add_squares(double* sum, Matrix x, cudaStream_t stream) {
  constexpr int64_t most_blocks = 1024;  // Each ends in an atomic addition to the one sum.
  with_target(x.type, {x}, [&]<class T, int N>(Target<T, N> on) {
    launch(squares_kernel<T, N>, flat_grid(x.width / N, most_blocks), stream, sum, on.data(x), x.width);
  });
}

void update(const UpdateBuffers& buffers, const UpdateRule<float>& rule, cudaStream_t stream) {
  const int64_t count = buffers.master.width;
  with_target(buffers.working.type,
              {buffers.master, buffers.gradient, buffers.first, buffers.second, buffers.working},
              [&]<class T, int N>(Target<T, N> on) {
                auto* kernel = &update_kernel<T, N, 0>;
                if (buffers.first.data != nullptr) {
                  kernel = &update_kernel<T, N, 1>;
                }
                if (buffers.second.data != nullptr) {
                  kernel = &update_kernel<T, N, 2>;
                }
                launch(kernel, flat_grid(count / N), stream, floats(buffers.master), floats(buffers.gradient),
                       floats(buffers.first), floats(buffers.second), on.data(buffers.working), count, rule);
              });
}

}  // namespace braid::kernels::cuda
