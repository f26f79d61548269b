// The tuned kernels that work element by element.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/cpu/column_sums.h"
#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/masked_sum.h"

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
      cpu::for_each(target, width,
                    [=](auto at) { store(out, at, gate_value<Kind>(load(gate, at)) * load(up, at)); });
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
      cpu::for_each(target, width, [=](auto at) {
        const auto gate = load(in, at);
        const auto up = load(in + width, at);
        const auto incoming = load(above, at);
        store(out, at, incoming * up * gate_slope<Kind>(gate));
        store(out + width, at, incoming * gate_value<Kind>(gate));
      });
    }
  });
  return dx;
}

template <GeluForm Form>
Tensor gelu_elements(const Tensor& x) {
  Tensor y = at::empty_like(x);
  cpu::for_elements(x, [&](auto target, Range range) {
    const auto* in = target.data(x) + range.begin;
    auto* out = target.data(y) + range.begin;
    cpu::for_each(target, range.size(), [=](auto at) { store(out, at, gelu_value<Form>(load(in, at))); });
  });
  return y;
}

template <GeluForm Form>
Tensor gelu_elements_backward(const Tensor& dy, const Tensor& x) {
  Tensor dx = at::empty_like(x);
  cpu::for_elements(x, [&](auto target, Range range) {
    const auto* in = target.data(x) + range.begin;
    const auto* above = target.data(dy) + range.begin;
    auto* out = target.data(dx) + range.begin;
    cpu::for_each(target, range.size(),
                  [=](auto at) { store(out, at, load(above, at) * gelu_slope<Form>(load(in, at))); });
  });
  return dx;
}

template <GeluForm Form>
Tensor gelu_rows_backward(const Tensor& dy, const Tensor& x, const Tensor& bias_gradient) {
  const int64_t width = x.size(-1);
  Tensor dx = at::empty_like(x);
  cpu::for_rows_with_sums(x, {bias_gradient}, [&](auto target, Range rows, float* sums) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto* in = target.data(x) + row * width;
      const auto* above = target.data(dy) + row * width;
      auto* out = target.data(dx) + row * width;
      cpu::for_each(target, width, [=](auto at) {
        const auto gradient = load(above, at) * gelu_slope<Form>(load(in, at));
        store(out, at, gradient);
        store(sums, at, load(sums, at) + gradient);
      });
    }
  });
  return dx;
}

template <class Target, class T>
void rotate_head(Target target, T* head, const float* cosine, const float* sine, int64_t half) {
  cpu::for_each(target, half, [=](auto at) {
    const auto a = load(head, at);
    const auto b = load(head + half, at);
    store(head, at, a * load(cosine, at) - b * load(sine, at));
    store(head + half, at, b * load(cosine, at) + a * load(sine, at));
  });
}

}  // namespace

Tensor CpuKernels::gelu(const Tensor& x, GeluForm form) const {
  return form == GeluForm::erf ? gelu_elements<GeluForm::erf>(x) : gelu_elements<GeluForm::tanh>(x);
}

Tensor CpuKernels::gelu_backward(const Tensor& dy, const Tensor& x, const Tensor& bias_gradient,
                                 GeluForm form) const {
  if (bias_gradient.defined()) {
    return form == GeluForm::erf ? gelu_rows_backward<GeluForm::erf>(dy, x, bias_gradient)
                                 : gelu_rows_backward<GeluForm::tanh>(dy, x, bias_gradient);
  }
  return form == GeluForm::erf ? gelu_elements_backward<GeluForm::erf>(dy, x)
                               : gelu_elements_backward<GeluForm::tanh>(dy, x);
}

Tensor CpuKernels::glu(const Tensor& x, Gate gate) const {
  return gate == Gate::silu ? gated_rows<Gate::silu>(x) : gated_rows<Gate::gelu>(x);
}

Tensor CpuKernels::glu_backward(const Tensor& dy, const Tensor& x, Gate gate) const {
  return gate == Gate::silu ? gated_rows_backward<Gate::silu>(dy, x) : gated_rows_backward<Gate::gelu>(dy, x);
}

Tensor CpuKernels::dropout(const Tensor& x, const DropoutMask& mask, const Tensor& residual) const {
  Tensor y = at::empty_like(x);
  cpu::for_rows(x, [&](auto target, Range rows) {
    const cpu::MaskedSum sum(target, y, x, mask, residual);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      sum.write(row);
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
          rotate_head(target, head, cosine, sine, 8);
        } else {
          rotate_head(target, head, cosine, sine, half);
        }
      }
    }
  });
}

}  // namespace braid::kernels
