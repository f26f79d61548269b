// The kernels that work element by element.
#include "kernels/cuda/threads.cuh"

namespace braid::kernels::cuda {
namespace {

template <class T, int N, GeluForm Form>
__global__ void gelu_kernel(T* y, const T* x, int64_t count) {
  for (int64_t at = first_element<N>(); at < count; at += element_stride<N>()) {
    Floats<N> values = load<N>(x + at);
    for (int i = 0; i < N; ++i) {
      values[i] = gelu_value<Form>(values[i]);
    }
    store<N>(y + at, values);
  }
}

template <class T, int N, GeluForm Form>
__global__ void gelu_backward_kernel(T* dx, const T* dy, const T* x, int64_t count) {
  for (int64_t at = first_element<N>(); at < count; at += element_stride<N>()) {
    const Floats<N> values = load<N>(x + at);
    Floats<N> gradients = load<N>(dy + at);
    for (int i = 0; i < N; ++i) {
      gradients[i] *= gelu_slope<Form>(values[i]);
    }
    store<N>(dx + at, gradients);
  }
}

template <class T, int N, Gate Kind>
__global__ void glu_kernel(T* y, const T* x, int64_t width) {
  const int64_t row = blockIdx.x * width;
  for (int64_t column = int64_t{N} * threadIdx.x; column < width; column += int64_t{N} * blockDim.x) {
    const Floats<N> gate = load<N>(x + 2 * row + column);
    Floats<N> up = load<N>(x + 2 * row + width + column);
    for (int i = 0; i < N; ++i) {
      up[i] *= gate_value<Kind>(gate[i]);
    }
    store<N>(y + row + column, up);
  }
}

template <class T, int N, Gate Kind>
__global__ void glu_backward_kernel(T* dx, const T* dy, const T* x, int64_t width) {
  const int64_t row = blockIdx.x * width;
  for (int64_t column = int64_t{N} * threadIdx.x; column < width; column += int64_t{N} * blockDim.x) {
    const Floats<N> gate = load<N>(x + 2 * row + column);
    const Floats<N> up = load<N>(x + 2 * row + width + column);
    Floats<N> dgate = load<N>(dy + row + column);
    Floats<N> dup = dgate;
    for (int i = 0; i < N; ++i) {
      dgate[i] *= up[i] * gate_slope<Kind>(gate[i]);
      dup[i] *= gate_value<Kind>(gate[i]);
    }
    store<N>(dx + 2 * row + column, dgate);
    store<N>(dx + 2 * row + width + column, dup);
  }
}

template <class T, int N>
__global__ void dropout_kernel(T* y, const T* x, const T* residual, int64_t width, MaskedRows rows) {
  const int64_t head = blockIdx.x / rows.positions;
  const auto kept = rows.mask.row<float>(head / rows.heads, head % rows.heads, blockIdx.x % rows.positions);
  const int64_t row = blockIdx.x * width;
  for (int64_t column = int64_t{N} * threadIdx.x; column < width; column += int64_t{N} * blockDim.x) {
    const Floats<N> values = x != nullptr ? load<N>(x + row + column) : Floats<N>();
    Floats<N> sums = residual != nullptr ? load<N>(residual + row + column) : Floats<N>();
    for (int i = 0; i < N; ++i) {
      sums[i] += (x != nullptr ? values[i] : 1.0F) * kept[column + i];
    }
    store<N>(y + row + column, sums);
  }
}

struct Turning {
  int64_t width;
  int64_t positions;
  int heads;
  int head_size;
  int half;  // Of the features that turn.
};

template <class T, int N>
__global__ void rotate_kernel(T* qkv, const float* cosines, const float* sines, Turning shape) {
  const int64_t angles = blockIdx.x % shape.positions * shape.half;
  for (int pair = static_cast<int>(threadIdx.x) * N; pair < shape.heads * shape.half;
       pair += static_cast<int>(blockDim.x) * N) {
    const int within = pair % shape.half;
    T* first = qkv + blockIdx.x * shape.width + (pair / shape.half * shape.head_size + within);
    const Floats<N> cosine = load<N>(cosines + angles + within);
    const Floats<N> sine = load<N>(sines + angles + within);
    Floats<N> a = load<N>(first);
    Floats<N> b = load<N>(first + shape.half);
    for (int i = 0; i < N; ++i) {
      const float turned = a[i] * cosine[i] - b[i] * sine[i];
      b[i] = b[i] * cosine[i] + a[i] * sine[i];
      a[i] = turned;
    }
    store<N>(first, a);
    store<N>(first + shape.half, b);
  }
}

}  // namespace

void gelu(Matrix y, Matrix x, GeluForm form, cudaStream_t stream) {
  with_target(x.type, {y, x}, [&]<class T, int N>(Target<T, N> on) {
    launch(form == GeluForm::erf ? &gelu_kernel<T, N, GeluForm::erf> : &gelu_kernel<T, N, GeluForm::tanh>,
           flat_grid(x.rows * x.width / N), stream, on.data(y), on.data(x), x.rows * x.width);
  });
}

void gelu_backward(Matrix dx, Matrix dy, Matrix x, GeluForm form, cudaStream_t stream) {
  with_target(x.type, {dx, dy, x}, [&]<class T, int N>(Target<T, N> on) {
    launch(form == GeluForm::erf ? &gelu_backward_kernel<T, N, GeluForm::erf>
                                 : &gelu_backward_kernel<T, N, GeluForm::tanh>,
           flat_grid(x.rows * x.width / N), stream, on.data(dx), on.data(dy), on.data(x), x.rows * x.width);
  });
}

void glu(Matrix y, Matrix x, Gate gate, cudaStream_t stream) {
  with_target(x.type, {y, x}, [&]<class T, int N>(Target<T, N> on) {
    launch(gate == Gate::silu ? &glu_kernel<T, N, Gate::silu> : &glu_kernel<T, N, Gate::gelu>,
           row_grid(y.rows, y.width / N), stream, on.data(y), on.data(x), y.width);
  });
}

void glu_backward(Matrix dx, Matrix dy, Matrix x, Gate gate, cudaStream_t stream) {
  with_target(x.type, {dx, dy, x}, [&]<class T, int N>(Target<T, N> on) {
    launch(
        gate == Gate::silu ? &glu_backward_kernel<T, N, Gate::silu> : &glu_backward_kernel<T, N, Gate::gelu>,
        row_grid(dy.rows, dy.width / N), stream, on.data(dx), on.data(dy), on.data(x), dy.width);
  });
}

void dropout(Matrix y, Matrix x, Matrix residual, const MaskedRows& rows, cudaStream_t stream) {
  with_target(y.type, {y, x, residual}, [&]<class T, int N>(Target<T, N> on) {
    launch(dropout_kernel<T, N>, row_grid(y.rows, y.width / N), stream, on.data(y), on.data(x),
           on.data(residual), y.width, rows);
  });
}

void rotate(Matrix qkv, int64_t heads, int64_t head_size, Matrix cosines, Matrix sines, cudaStream_t stream) {
  const Turning shape{qkv.width, cosines.rows, static_cast<int>(heads), static_cast<int>(head_size),
                      static_cast<int>(cosines.width)};
  const Matrix by_head{.data = qkv.data, .stride = head_size};
  with_target(qkv.type, {by_head, cosines, sines}, [&]<class T, int N>(Target<T, N> on) {
    launch(rotate_kernel<T, N>, row_grid(qkv.rows, heads * shape.half / N), stream, on.data(qkv),
           floats(cosines), floats(sines), shape);
  });
}

}  // namespace braid::kernels::cuda
