#include "parallel/nn/layers/tensor_group.h"

#include "parallel/nn/layer_support.h"

namespace braid {

at::Tensor all_reduce_gradient(const at::Tensor& x, const Context& context) {
  if (context.tensor.parts == 1 || !x.requires_grad()) {
    return x;
  }
  if (context.trace != nullptr) {
    context.trace->record_collectives({},
                                      Collective{CollectiveKind::all_reduce, x.numel() * x.element_size()});
  }
  return with_backward({x}, x, [context](const at::Tensor& dy) {
    // Autograd may have given the same gradient to other nodes.
    const at::Tensor sum = dy.clone();
    sum_over_tensor_group(sum.view(-1), context).wait();
    return std::vector{sum};
  });
}

}  // namespace braid
