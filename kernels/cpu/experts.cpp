// The tuned kernels of a mixture of experts. Their grouped products are the usual ones, a group at a time.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"

namespace braid::kernels {

using at::Tensor;

namespace {

// An insertion sort into the `count` best so far. No comparison with a NaN holds, so one stays where it
// lands.
void top_of_row(const float* scores, int64_t columns, int64_t* best, int64_t count) {
  for (int64_t column = 0; column < columns; ++column) {
    int64_t place = std::min(column, count);
    for (; place > 0 && scores[column] > scores[best[place - 1]]; --place) {
      if (place < count) {
        best[place] = best[place - 1];
      }
    }
    if (place < count) {
      best[place] = column;
    }
  }
}

template <Gate Kind>
Tensor weighted_gated_rows(const Tensor& x, const Tensor& weights) {
  const int64_t width = x.size(1) / 2;
  Tensor y = at::empty({x.size(0), width}, x.options());
  cpu::for_rows(x, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float weight = weights.const_data_ptr<float>()[row];
      const auto* in = target.data(x) + row * 2 * width;
      auto* out = target.data(y) + row * width;
      cpu::for_each(target, width, [=](auto at) {
        store(out, at, gate_value<Kind>(load(in, at)) * load(in + width, at) * weight);
      });
    }
  });
  return y;
}

template <Gate Kind>
WeightedGluGradients weighted_gated_rows_backward(const Tensor& dy, const Tensor& x, const Tensor& weights) {
  const int64_t width = dy.size(1);
  WeightedGluGradients results{
      .x = at::empty_like(x), .weights = at::empty_like(weights), .output = at::empty_like(dy)};
  cpu::for_rows(x, [&](auto target, Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const float weight = weights.const_data_ptr<float>()[row];
      const auto* in = target.data(x) + row * 2 * width;
      const auto* above = target.data(dy) + row * width;
      auto* dx = target.data(results.x) + row * 2 * width;
      auto* y = target.data(results.output) + row * width;
      results.weights.data_ptr<float>()[row] = cpu::sum_over(target, width, [=](auto at) {
        const auto gate = load(in, at);
        const auto up = load(in + width, at);
        const auto incoming = load(above, at);
        const auto value = gate_value<Kind>(gate);
        store(dx, at, incoming * weight * up * gate_slope<Kind>(gate));
        store(dx + width, at, incoming * weight * value);
        store(y, at, value * up * weight);
        return incoming * value * up;
      });
    }
  });
  return results;
}

}  // namespace

Tensor CpuKernels::top_k(const Tensor& scores, int64_t count) const {
  const int64_t columns = scores.size(1);
  Tensor best = at::empty({scores.size(0), count}, at::kLong);
  cpu::on_threads(cpu::threads_for(scores.size(0), columns * count), [&](Share share) {
    const Range rows = split(scores.size(0), share);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      top_of_row(scores.const_data_ptr<float>() + row * columns, columns,
                 best.data_ptr<int64_t>() + row * count, count);
    }
  });
  return best;
}

Tensor CpuKernels::weighted_glu(const Tensor& x, const Tensor& weights, Gate gate) const {
  return gate == Gate::silu ? weighted_gated_rows<Gate::silu>(x, weights)
                            : weighted_gated_rows<Gate::gelu>(x, weights);
}

WeightedGluGradients CpuKernels::weighted_glu_backward(const Tensor& dy, const Tensor& x,
                                                       const Tensor& weights, Gate gate) const {
  return gate == Gate::silu ? weighted_gated_rows_backward<Gate::silu>(dy, x, weights)
                            : weighted_gated_rows_backward<Gate::gelu>(dy, x, weights);
}

// A row may be named several times, so each thread takes some rows of the sums, and looks through all terms.
void CpuKernels::add_to_rows(const Tensor& sums, const Tensor& rows, const Tensor& terms) const {
  const int64_t width = terms.size(1);
  const auto* named = rows.const_data_ptr<int64_t>();
  cpu::run(terms, cpu::threads_for(terms.size(0), width), [&](auto target, Share share) {
    const Range own = split(sums.size(0), share);
    for (int64_t term = 0; term < terms.size(0); ++term) {
      if (own.contains(named[term])) {
        float* sum = sums.data_ptr<float>() + named[term] * width;
        const auto* in = target.data(terms) + term * width;
        cpu::for_each(target, width, [=](auto at) { store(sum, at, load(sum, at) + load(in, at)); });
      }
    }
  });
}

// Enough to repay packing an expert's weights, and few enough that the rows stay in the last-level cache.
int64_t CpuKernels::expert_chunk_rows() const { return 1024; }

}  // namespace braid::kernels
