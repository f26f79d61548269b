// The reference kernels of a mixture of experts. A back end that overrides only `matmul` and `glu` gets its
// own in these.
#include "kernels/kernels.h"

namespace braid::kernels {
namespace {

at::Tensor rows_of_group(const at::Tensor& x, const RowGroup& group) {
  return x.narrow(0, group.rows.begin, group.rows.size());
}

}  // namespace

// LibTorch's `topk` does not say how it breaks ties.
at::Tensor Kernels::top_k(const at::Tensor& scores, int64_t count) const {
  return scores.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, count).contiguous();
}

void Kernels::grouped_matmul(const at::Tensor& out, const at::Tensor& a, const at::Tensor& stack,
                             const std::vector<RowGroup>& groups) const {
  for (const RowGroup& group : groups) {
    matmul(rows_of_group(out, group), rows_of_group(a, group), stack[group.matrix], {});
  }
}

void Kernels::grouped_outer_products(const at::Tensor& stack, const at::Tensor& a, const at::Tensor& b,
                                     const std::vector<RowGroup>& groups) const {
  for (const RowGroup& group : groups) {
    matmul(stack[group.matrix], rows_of_group(a, group).t(), rows_of_group(b, group),
           {.accumulate = group.accumulate});
  }
}

at::Tensor Kernels::weighted_glu(const at::Tensor& x, const at::Tensor& weights, Gate gate) const {
  return glu(x, gate).mul_(weights.unsqueeze(1));
}

WeightedGluGradients Kernels::weighted_glu_backward(const at::Tensor& dy, const at::Tensor& x,
                                                    const at::Tensor& weights, Gate gate) const {
  const at::Tensor gated = glu(x, gate);
  const at::Tensor weight_gradients = wide(gated).mul(dy).sum(1);
  return {.x = glu_backward(dy.clone().mul_(weights.unsqueeze(1)), x, gate),
          .weights = weight_gradients,
          .output = gated.mul_(weights.unsqueeze(1))};
}

void Kernels::add_to_rows(const at::Tensor& sums, const at::Tensor& rows, const at::Tensor& terms) const {
  sums.index_add_(0, rows, wide(terms));
}

}  // namespace braid::kernels
