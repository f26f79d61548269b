// The tuned LayerNorm and RMSNorm, and the column sums that bias gradients are.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/cpu/column_sums.h"
#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/masked_sum.h"

namespace braid::kernels {
namespace {

using at::Tensor;

// A norm's two passes over one row. Its parameters are widened once, for all the rows.
template <class Target>
class RowNorm {
 public:
  using T = typename Target::Element;

  RowNorm(Target target, const Tensor& weight, const Tensor& bias, const NormOptions& options)
      : width_(weight.numel()), options_(options), gains_(width_), offsets_(width_) {
    widen(gains_.data(), target.data(weight), static_cast<float>(options.weight_offset));
    if (bias.defined()) {
      widen(offsets_.data(), target.data(bias), 0);
    }
  }

  void forward(T* y, const T* x) const {
    const float mean = mean_of(x);
    const RowStatistics statistics{mean, inverse_deviation_of(x, mean)};
    cpu::for_each(Target(), width_, [=, gains = gains_.data(), offsets = offsets_.data()](auto at) {
      store(y, at, statistics.normalised(load(x, at)) * load(gains, at) + load(offsets, at));
    });
  }

  // It recomputes the statistics: the row is in the cache by then, and forward has less to save.
  void backward(T* dx, float* dweight, float* dbias, const T* dy, const T* x, const T* addend) const {
    const auto scaled = [=, gains = gains_.data()](auto at) { return load(dy, at) * load(gains, at); };
    const float mean = mean_of(x);
    const float common = options_.centered ? average(scaled) : 0;
    const RowStatistics statistics{mean, inverse_deviation_of(x, mean)};
    const float along =
        average([=](auto at) { return scaled(at) * (load(x, at) - mean); }) * statistics.inverse;
    cpu::for_each(Target(), width_, [=](auto at) {
      const auto value = load(x, at);
      const auto above = load(dy, at);
      store(dx, at, statistics.input_gradient(value, scaled(at), common, along) + load(addend, at));
      store(dweight, at, load(dweight, at) + above * statistics.normalised(value));
      store(dbias, at, load(dbias, at) + above);
    });
  }

 private:
  void widen(float* to, const T* from, float offset) const {
    cpu::for_each(Target(), width_, [=](auto at) { store(to, at, load(from, at) + offset); });
  }

  template <class Term>
  float average(const Term& term) const {
    return cpu::sum_over(Target(), width_, term) / static_cast<float>(width_);
  }

  float mean_of(const T* x) const {
    return options_.centered ? average([=](auto at) { return load(x, at); }) : 0;
  }

  float inverse_deviation_of(const T* x, float mean) const {
    const float variance = average([=](auto at) { return (load(x, at) - mean) * (load(x, at) - mean); });
    return inverse_deviation(variance, static_cast<float>(options_.epsilon));
  }

  int64_t width_;
  NormOptions options_;
  std::vector<float> gains_;
  std::vector<float> offsets_;
};

// Calls `body(first, norm, is_key)` for each query and key head of some rows, where `first` is the index of
// its first element. The value heads go from `from` to `to` as they are.
template <class Target, class T, class Body>
void for_each_normed_head(Target target, T* to, const T* from, Range rows, const HeadNormOptions& options,
                          const Body& body) {
  const int64_t size = options.query_weight.numel();
  const int64_t normed = options.heads + options.kv_heads;
  const RowNorm query_norm(target, options.query_weight, {}, options.norm);
  const RowNorm key_norm(target, options.key_weight, {}, options.norm);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    int64_t first = row * (normed + options.kv_heads) * size;
    for (int64_t head = 0; head < normed; ++head, first += size) {
      const bool is_key = head >= options.heads;
      body(first, is_key ? key_norm : query_norm, is_key);
    }
    std::copy_n(from + first, options.kv_heads * size, to + first);
  }
}

}  // namespace

void CpuKernels::add_column_sums(const Tensor& sums, const Tensor& x) const {
  const int64_t width = x.size(-1);
  const int64_t rows = cpu::row_count(x);
  cpu::run(x, cpu::threads_for(ceil_div(width, 64), rows * 64), [&](auto target, Share share) {
    const Range columns = split(width, share, 64);
    auto* out = sums.data_ptr<float>() + columns.begin;
    const auto* in = target.data(x) + columns.begin;
    for (int64_t row = 0; row < rows; ++row, in += width) {
      cpu::for_each(target, columns.size(), [=](auto at) { store(out, at, load(out, at) + load(in, at)); });
    }
  });
}

Tensor CpuKernels::norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const NormOptions& options) const {
  const int64_t width = x.size(-1);
  Tensor y = at::empty_like(x);
  cpu::for_rows(x, [&](auto target, Range rows) {
    const RowNorm row_norm(target, weight, bias, options);
    const auto* in = target.data(x);
    auto* out = target.data(y);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      row_norm.forward(out + row * width, in + row * width);
    }
  });
  return y;
}

NormedSum CpuKernels::add_and_norm(const Tensor& x, const DropoutMask& mask, const Tensor& residual,
                                   const Tensor& weight, const Tensor& bias,
                                   const NormOptions& options) const {
  const int64_t width = x.size(-1);
  NormedSum made{at::empty_like(x), at::empty_like(x)};
  cpu::for_rows(x, [&](auto target, Range rows) {
    const cpu::MaskedSum sum(target, made.sum, x, mask, residual);
    const RowNorm row_norm(target, weight, bias, options);
    const auto* in = target.data(made.sum);
    auto* out = target.data(made.normed);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      sum.write(row);
      row_norm.forward(out + row * width, in + row * width);
    }
  });
  return made;
}

Tensor CpuKernels::norm_backward(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                 const Tensor& weight_gradient, const Tensor& bias_gradient,
                                 const Tensor& residual, const NormOptions& options) const {
  const int64_t width = x.size(-1);
  // Without a residual, every row adds the same zeros.
  const Tensor addends = residual.defined() ? residual : at::zeros({width}, x.options());
  const int64_t addend_stride = residual.defined() ? width : 0;
  Tensor dx = at::empty_like(x);
  cpu::for_rows_with_sums(x, {weight_gradient, bias_gradient}, [&](auto target, Range rows, float* sums) {
    const RowNorm row_norm(target, weight, {}, options);
    const auto* in = target.data(x);
    const auto* above = target.data(dy);
    const auto* addend = target.data(addends);
    auto* out = target.data(dx);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first = row * width;
      row_norm.backward(out + first, sums, sums + width, above + first, in + first,
                        addend + row * addend_stride);
    }
  });
  return dx;
}

Tensor CpuKernels::norm_heads(const Tensor& qkv, const HeadNormOptions& options) const {
  Tensor y = at::empty_like(qkv);
  cpu::for_rows(qkv, [&](auto target, Range rows) {
    const auto* in = target.data(qkv);
    auto* out = target.data(y);
    for_each_normed_head(target, out, in, rows, options,
                         [&](int64_t first, const auto& head_norm, bool /*is_key*/) {
                           head_norm.forward(out + first, in + first);
                         });
  });
  return y;
}

Tensor CpuKernels::norm_heads_backward(const Tensor& dy, const Tensor& qkv, const Tensor& weight_gradients,
                                       const HeadNormOptions& options) const {
  const int64_t size = options.query_weight.numel();
  const Tensor zeros = at::zeros({size}, qkv.options());
  Tensor dx = at::empty_like(qkv);
  // Heads have no bias, so its sums are dropped.
  cpu::for_rows_with_sums(qkv, {weight_gradients, {}}, [&](auto target, Range rows, float* sums) {
    const auto* in = target.data(qkv);
    const auto* above = target.data(dy);
    const auto* addend = target.data(zeros);
    auto* out = target.data(dx);
    for_each_normed_head(target, out, above, rows, options,
                         [&](int64_t first, const auto& head_norm, bool is_key) {
                           head_norm.backward(out + first, sums + (is_key ? size : 0), sums + 2 * size,
                                              above + first, in + first, addend);
                         });
  });
  return dx;
}

}  // namespace braid::kernels
