#include "parallel/nn/layers/tensor_group.h"

#include "parallel/nn/layer_support.h"

namespace braid {
namespace {

using at::Tensor;

Tensor summed_copy(const Tensor& x, const Context& context) {
  Tensor sum = untracked(x).clone(at::MemoryFormat::Contiguous);
  sum_over_tensor_group(sum.view(-1), context).wait();
  return sum;
}

Collective all_reduce_of(const Tensor& x) {
  return {CollectiveKind::all_reduce, x.numel() * x.element_size()};
}

// `y`, as computed from `x`.
Tensor with_summed_gradient(const Tensor& x, const Tensor& y, const Context& context) {
  if (!x.requires_grad()) {
    return y;
  }
  if (context.trace != nullptr) {
    context.trace->record_collectives({}, all_reduce_of(x));
  }
  return with_backward({x}, y, [context](const Tensor& dy) { return std::vector{summed_copy(dy, context)}; });
}

}  // namespace

Tensor all_reduce(const Tensor& x, const Context& context) {
  if (context.tensor.parts == 1) {
    return x;
  }
  if (context.trace != nullptr) {
    context.trace->record_collectives(all_reduce_of(x), {});
  }
  return with_summed_gradient(x, summed_copy(x, context), context);
}

Tensor all_reduce_gradient(const Tensor& x, const Context& context) {
  return context.tensor.parts == 1 ? x : with_summed_gradient(x, x, context);
}

}  // namespace braid
