#include "parallel/trace.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace braid {

at::Tensor Trace::note(const Operation& operation) {
  int64_t input_bytes = 0;
  for (const at::Tensor& input : operation.inputs) {
    input_bytes += static_cast<int64_t>(input.nbytes());
    if (operation.saves_inputs) save(input);
  }
  const int64_t operand_bytes = input_bytes + bytes(operation.output);
  description_.flops += operation.flops;
  description_.scores += operation.scores;
  if (operation.scores > 0) description_.attention_flops += operation.flops;
  if (operation.backward_collective) description_.hiding_flops += operation.flops;
  if (operation.flops > 0 && operation.weight) {
    description_.streamed_bytes += bytes(parameters_.shape(operation.weight));
  }
  ++description_.operations;
  description_.streamed_bytes += operand_bytes + operation.saved_bytes + operation.scratch_bytes;
  description_.saved_bytes += operation.saved_bytes;
  // The gradients of the operands exist together, beside whatever the kernel makes on the way.
  const int64_t temporaries = kernels_.temporaries() * std::max(operand_bytes, operation.saved_bytes);
  description_.scratch_bytes =
      std::max(description_.scratch_bytes, operand_bytes + temporaries + operation.scratch_bytes);

  if (operation.weight) buckets_.insert(parameters_.bucket_of(operation.weight));
  if (tensor_.parts > 1) {
    std::vector<Collective>& backward = description_.backward_collectives;
    if (operation.forward_collective) {
      description_.forward_collectives.push_back(*operation.forward_collective);
    }
    if (operation.backward_collective) backward.insert(backward.begin(), *operation.backward_collective);
  }
  return activation(operation.output);
}

at::Tensor Trace::activation(const Shape& shape) const {
  return at::empty(shape, at::TensorOptions(at::kMeta).dtype(scalar_type(precision_)));
}

void Trace::save(const at::Tensor& tensor) {
  if (std::ranges::any_of(saved_, [&](const at::Tensor& other) { return other.is_same(tensor); })) return;
  saved_.push_back(tensor);
  description_.saved_bytes += static_cast<int64_t>(tensor.nbytes());
}

}  // namespace braid
