#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/packed_product.h"
#include "kernels/cpu/product.h"
#include "support/range.h"

namespace braid::kernels {
namespace {

using at::Tensor;

template <class T>
cpu::MatrixOf<T> matrix_of(const Tensor& x) {
  // LibTorch leaves the stride of a dimension of size one arbitrary.
  return {static_cast<T*>(x.data_ptr()), x.stride(0), x.size(1) == 1 ? 1 : x.stride(1)};
}

bool has_contiguous_rows(const Tensor& x) { return x.size(1) == 1 || x.stride(1) == 1; }

int64_t workspace_floats() {
  if (cpu::vector_lanes() == 16) {
    return cpu::PackedProduct<cpu::FloatMultiplier<16>>::workspace_floats;
  }
  return cpu::vector_lanes() == 8 ? cpu::PackedProduct<cpu::FloatMultiplier<8>>::workspace_floats : 0;
}

// Each thread takes a rectangle of the output, and reads the operands' rows and columns for it. This gives
// the number of rectangles across, for which those are fewest. Columns count twice, as they are always
// packed.
int parts_across(const Tensor& out, int threads) {
  const auto cost = [&](int across) { return out.size(0) * across / threads + 2 * out.size(1) / across; };
  int best = 1;
  for (int across = 2; across <= threads; ++across) {
    best = threads % across == 0 && cost(across) < cost(best) ? across : best;
  }
  return best;
}

template <class Multiplier>
void multiply_rectangle(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options,
                        Share share, float* workspace) {
  using Product = cpu::PackedProduct<Multiplier>;
  using Element = typename Multiplier::Element;
  const int across = parts_across(out, share.parts);
  const Range rows = split(out.size(0), {share.index / across, share.parts / across}, Product::height);
  const Range columns = split(out.size(1), {share.index % across, across}, Multiplier::lanes);
  if (rows.empty() || columns.empty()) {
    return;
  }
  const auto own = [&](auto matrix) { return matrix.from_row(rows.begin).from_column(columns.begin); };
  const auto left = matrix_of<Element>(a).from_row(rows.begin);
  const auto right = matrix_of<Element>(b).from_column(columns.begin);
  const cpu::Extent extent{rows.size(), columns.size(), a.size(1)};
  const Element* bias = options.bias.defined()
                            ? static_cast<const Element*>(options.bias.const_data_ptr()) + columns.begin
                            : nullptr;
  if (out.scalar_type() == at::kFloat) {
    Product(workspace).run(own(matrix_of<float>(out)), left, right, extent, bias, options.accumulate);
  } else if constexpr (Multiplier::per_word == 2) {
    Product(workspace).run_narrow(own(matrix_of<Element>(out)), left, right, extent, bias,
                                  options.accumulate);
  }
}

void packed_product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  const int threads = cpu::threads_for(out.numel(), std::max<int64_t>(1, a.size(1) / 16));
  const Tensor workspace = at::empty({threads, workspace_floats()}, at::kFloat);
  cpu::run(a, threads, [&]<class Target>(Target /*target*/, Share share) {
    if constexpr (Target::has_own_products) {
      multiply_rectangle<typename Target::Multiplier>(
          out, a, b, options, share, workspace.data_ptr<float>() + share.index * workspace.size(1));
    }
  });
}

// Packing a transposed left operand is slow, and a few columns do not repay it. In the transposed product,
// that operand is on the right, where it is packed row by row. LoRA's B has such a gradient.
bool is_faster_transposed(const Tensor& out, const Tensor& a, const MatmulOptions& options) {
  constexpr int64_t most_columns = 32;
  return out.scalar_type() == at::kFloat && !has_contiguous_rows(a) && !options.bias.defined() &&
         out.size(1) <= most_columns && out.size(0) > 2 * most_columns;
}

void transposed_product(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulates) {
  const Tensor transpose = at::empty({out.size(1), out.size(0)}, at::kFloat);
  packed_product(transpose, b.t(), a.t(), {});
  if (accumulates) {
    out.add_(transpose.t());
  } else {
    out.copy_(transpose.t());
  }
}

// The libraries are slower than Braid's own product, except in bf16 with AMX.
void fastest_product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  const bool suits_output =
      has_contiguous_rows(out) && (out.scalar_type() == at::kFloat || has_contiguous_rows(a));
  if (cpu::has_own_products(a) && suits_output && a.numel() > 0 && b.numel() > 0) {
    return is_faster_transposed(out, a, options) ? transposed_product(out, a, b, options.accumulate)
                                                 : packed_product(out, a, b, options);
  }
  cpu::product_suits(b) ? cpu::product(out, a, b, options) : Kernels().matmul(out, a, b, options);
}

// Without instructions for the narrow type, an fp32 product of widened operands is by far the fastest.
// Working in panels bounds the wide copies to a few mebibytes.
void widened_product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  constexpr int64_t panel = 768;
  for (int64_t row = 0; row < out.size(0); row += panel) {
    for (int64_t column = 0; column < out.size(1); column += panel) {
      const Tensor target = out.slice(0, row, row + panel).slice(1, column, column + panel);
      const Tensor sums = at::empty(target.sizes(), at::kFloat);
      if (options.accumulate) {
        sums.copy_(target);
      }
      for (int64_t k = 0; k < a.size(1); k += panel) {
        fastest_product(sums, a.slice(0, row, row + panel).slice(1, k, k + panel).to(at::kFloat),
                        b.slice(0, k, k + panel).slice(1, column, column + panel).to(at::kFloat),
                        {.accumulate = options.accumulate || k > 0});
      }
      if (options.bias.defined()) {
        sums.add_(options.bias.slice(0, column, column + panel).to(at::kFloat));
      }
      target.copy_(sums);
    }
  }
}

}  // namespace

// The allocator's slack covers one thread's workspace.
int64_t CpuKernels::linear_scratch_bytes(const Tensor& /*x*/, int64_t /*outputs*/) const {
  return (at::get_num_threads() - 1) * workspace_floats() * static_cast<int64_t>(sizeof(float));
}

void CpuKernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                        const MatmulOptions& options) const {
  if (a.scalar_type() == at::kFloat || (a.scalar_type() == at::kBFloat16 && cpu::has_fast_bf16())) {
    fastest_product(out, a, b, options);
  } else {
    widened_product(out, a, b, options);
  }
}

}  // namespace braid::kernels
