// The tuned kernels that work element by element.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {

using at::Tensor;

namespace {

template <Gate Kind>
Tensor gated_rows(const Tensor& x) {
  std::vector<int64_t> shape = x.sizes().vec();
  const int64_t width = shape.back() /= 2;
  Tensor y = at::empty(shape, x.options());
  cpu::for_rows(x, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* gate = target.data(x) + row * 2 * width;
      const auto* up = gate + width;
      auto* out = target.data(y) + row * width;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        out[i] = gate_value<Kind>(gate[i]) * up[i];
      }
    }
  });
  return y;
}

template <Gate Kind>
Tensor gated_rows_backward(const Tensor& dy, const Tensor& x) {
  const int64_t width = dy.size(-1);
  Tensor dx = at::empty_like(x);
  cpu::for_rows(x, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* in = target.data(x) + row * 2 * width;
      const auto* above = target.data(dy) + row * width;
      auto* out = target.data(dx) + row * 2 * width;
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) {
        const float gate = in[i];
        const float up = in[width + i];
        const float incoming = above[i];
        out[i] = incoming * up * gate_slope<Kind>(gate);
        out[width + i] = incoming * gate_value<Kind>(gate);
      }
    }
  });
  return dx;
}

template <GeluForm Form>
Tensor gelu_elements(const Tensor& x) {
  Tensor y = at::empty_like(x);
  cpu::for_elements(x, [&](auto target, Range range) {
    const auto* in = target.data(x);
    auto* out = target.data(y);
#pragma omp simd
    for (int64_t i = range.begin; i < range.end; ++i) {
      out[i] = gelu_value<Form>(in[i]);
    }
  });
  return y;
}

template <GeluForm Form>
Tensor gelu_elements_backward(const Tensor& dy, const Tensor& x) {
  Tensor dx = at::empty_like(x);
  cpu::for_elements(x, [&](auto target, Range range) {
    const auto* in = target.data(x);
    const auto* above = target.data(dy);
    auto* out = target.data(dx);
#pragma omp simd
    for (int64_t i = range.begin; i < range.end; ++i) {
      out[i] = above[i] * gelu_slope<Form>(in[i]);
    }
  });
  return dx;
}

template <class T>
void rotate_head(T* head, const float* cosine, const float* sine, int64_t half) {
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float a = head[i];
    const float b = head[half + i];
    head[i] = a * cosine[i] - b * sine[i];
    head[half + i] = b * cosine[i] + a * sine[i];
  }
}

}  // namespace

Tensor CpuKernels::gelu(const Tensor& x, GeluForm form) const {
  return form == GeluForm::erf ? gelu_elements<GeluForm::erf>(x) : gelu_elements<GeluForm::tanh>(x);
}

Tensor CpuKernels::gelu_backward(const Tensor& dy, const Tensor& x, const Tensor& bias_gradient,
                                 GeluForm form) const {
  Tensor dx = form == GeluForm::erf ? gelu_elements_backward<GeluForm::erf>(dy, x)
                                    : gelu_elements_backward<GeluForm::tanh>(dy, x);
  if (bias_gradient.defined()) {
    add_column_sums(bias_gradient, dx);
  }
  return dx;
}

Tensor CpuKernels::glu(const Tensor& x, Gate gate) const {
  return gate == Gate::silu ? gated_rows<Gate::silu>(x) : gated_rows<Gate::gelu>(x);
}

Tensor CpuKernels::glu_backward(const Tensor& dy, const Tensor& x, Gate gate) const {
  return gate == Gate::silu ? gated_rows_backward<Gate::silu>(dy, x) : gated_rows_backward<Gate::gelu>(dy, x);
}

Tensor CpuKernels::dropout(const Tensor& x, const DropoutMask& mask, const Tensor& residual) const {
  if (mask.rate == 0) {
    return residual.defined() ? x.add(residual) : x.clone();
  }
  const int64_t sequence = x.size(1);
  const int64_t width = x.size(2);
  Tensor y = at::empty_like(x);
  cpu::for_rows(x, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto kept = mask.row<float>(row / sequence, 0, row % sequence);
      const auto* in = target.data(x) + row * width;
      auto* out = target.data(y) + row * width;
      if (residual.defined()) {
        const auto* base = target.data(residual) + row * width;
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          out[i] = base[i] + in[i] * kept[i];
        }
      } else {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          out[i] = in[i] * kept[i];
        }
      }
    }
  });
  return y;
}

void CpuKernels::rotate(const Tensor& qkv, const Tensor& cosines, const Tensor& sines,
                        const AttentionOptions& options) const {
  const int64_t half = cosines.size(-1);
  cpu::for_rows(qkv, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float* cosine = cosines.const_data_ptr<float>() + row % qkv.size(1) * half;
      const float* sine = sines.const_data_ptr<float>() + row % qkv.size(1) * half;
      auto* head = target.data(qkv) + row * qkv.size(2);
      for (int64_t turned = 0; turned < options.heads + options.kv_heads;
           ++turned, head += options.head_size) {
        // Some models turn only a few features, which a loop of unknown length would take one by one.
        if (half == 8) {
          rotate_head(head, cosine, sine, 8);
        } else {
          rotate_head(head, cosine, sine, half);
        }
      }
    }
  });
}

}  // namespace braid::kernels
