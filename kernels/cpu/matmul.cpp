#include <ATen/ops/empty.h>

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/product.h"
#include "support/range.h"

namespace braid {
namespace {

using at::Tensor;

void fastest_product(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& options) {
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

void CpuKernels::matmul(const Tensor& out, const Tensor& a, const Tensor& b,
                        const MatmulOptions& options) const {
  if (a.scalar_type() == at::kFloat || (a.scalar_type() == at::kBFloat16 && cpu::has_fast_bf16())) {
    fastest_product(out, a, b, options);
  } else {
    widened_product(out, a, b, options);
  }
}

}  // namespace braid
