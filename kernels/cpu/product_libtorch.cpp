// Matrix products for a build without oneDNN.
#include "kernels/cpu/dispatch.h"
#include "kernels/cpu/product.h"

namespace braid::kernels {

bool cpu::has_fast_bf16() { return multiplies_pairs() && !multiplies_tiles(); }

bool cpu::product_suits(const at::Tensor& /*b*/) { return true; }

void cpu::product(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b,
                  const MatmulOptions& options) {
  Kernels().matmul(out, a, b, options);
}

}  // namespace braid::kernels
