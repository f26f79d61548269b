#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/packed_product.h"
#include "kernels/cpu/product.h"
#include "support/range.h"

namespace braid {
namespace {

using at::Tensor;
using Product = cpu::PackedProduct<8>;

cpu::Matrix matrix_of(const Tensor& x) {
  // LibTorch leaves the stride of a dimension of size one arbitrary.
  return {static_cast<float*>(x.data_ptr()), x.stride(0), x.size(1) == 1 ? 1 : x.stride(1)};
}

// Each thread takes a band of the output, across its longer side.
void packed_product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  const cpu::Extent whole{out.size(0), out.size(1), a.size(1)};
  const int threads = cpu::threads_for(out.numel(), std::max<int64_t>(1, whole.depth / 16));
  const Tensor workspace = at::empty({threads, Product::workspace_floats}, at::kFloat);
  const float* bias = options.bias.defined() ? options.bias.const_data_ptr<float>() : nullptr;
  cpu::run(a, threads, [&]<class Target>(Target /*target*/, Share share) {
    const bool by_rows = whole.rows >= whole.columns;
    const Range rows = by_rows ? split(whole.rows, share, Product::height) : Range{0, whole.rows};
    const Range columns = by_rows ? Range{0, whole.columns} : split(whole.columns, share, Product::width);
    if (rows.empty() || columns.empty()) return;
    if constexpr (std::is_same_v<Target, cpu::Target<float, 8>>) {
      Product(workspace.data_ptr<float>() + share.index * Product::workspace_floats)
          .run(matrix_of(out).from_row(rows.begin).from_column(columns.begin),
               matrix_of(a).from_row(rows.begin), matrix_of(b).from_column(columns.begin),
               {rows.size(), columns.size(), whole.depth}, bias != nullptr ? bias + columns.begin : nullptr,
               options.accumulate);
    }
  });
}

// With AVX2, the libraries are slower than Braid's own product. With AVX-512, oneDNN is as fast.
void fastest_product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
  const bool suits_own = cpu::vector_lanes() == 8 && a.scalar_type() == at::kFloat && a.numel() > 0 &&
                         b.numel() > 0 && matrix_of(out).column_step == 1;
  if (suits_own) return packed_product(out, a, b, options);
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
      if (options.accumulate) sums.copy_(target);
      for (int64_t k = 0; k < a.size(1); k += panel) {
        fastest_product(sums, a.slice(0, row, row + panel).slice(1, k, k + panel).to(at::kFloat),
                        b.slice(0, k, k + panel).slice(1, column, column + panel).to(at::kFloat),
                        {.accumulate = options.accumulate || k > 0});
      }
      if (options.bias.defined()) sums.add_(options.bias.slice(0, column, column + panel).to(at::kFloat));
      target.copy_(sums);
    }
  }
}

}  // namespace

// The allocator's slack covers one thread's workspace.
int64_t CpuKernels::linear_scratch_bytes(const Tensor& /*x*/, int64_t /*outputs*/) const {
  const int64_t further_threads = cpu::vector_lanes() == 8 ? at::get_num_threads() - 1 : 0;
  return further_threads * Product::workspace_floats * static_cast<int64_t>(sizeof(float));
}

void CpuKernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                        const MatmulOptions& options) const {
  if (a.scalar_type() == at::kFloat || (a.scalar_type() == at::kBFloat16 && cpu::has_fast_bf16())) {
    fastest_product(out, a, b, options);
  } else {
    widened_product(out, a, b, options);
  }
}

}  // namespace braid
