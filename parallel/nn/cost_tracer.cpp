#include "parallel/nn/cost_tracer.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "kernels/kernels.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/parameters.h"
#include "support/error.h"

namespace braid {

CostTracer::CostTracer(const kernels::Kernels& kernels, const Parameters& parameters, Precision precision,
                       Share tensor, bool is_plain)
    : kernels_(kernels), parameters_(parameters), precision_(precision), tensor_(tensor) {
  if (is_plain) {
    operator_profiler_.emplace();
  }
}

at::Tensor CostTracer::record(const Operation& operation) {
  int64_t input_bytes = 0;
  for (const at::Tensor& input : operation.inputs) {
    if (!input.defined()) {
      continue;
    }
    consume(input);
    input_bytes += static_cast<int64_t>(input.nbytes());
    if (operation.saves_inputs && operation.is_linear) {
      save_or_recompute(input);
    } else if (operation.saves_inputs) {
      save(input);
    }
  }
  const int64_t operand_bytes = input_bytes + bytes(operation.output);
  description_.flops += operation.flops;
  description_.frozen_flops += operation.frozen_flops;
  description_.expert_flops += operation.expert_flops;
  description_.scores += operation.scores;
  if (operation.scores > 0) {
    description_.attention_flops += operation.flops;
  }
  if (operation.backward_collective) {
    description_.hiding_flops += operation.is_linear ? operation.weight_flops : operation.flops;
  }
  if (operation.flops > 0 && operation.weight) {
    description_.streamed_bytes += bytes(parameters_.shape(operation.weight));
  }
  description_.weight_flops += operation.weight_flops;
  description_.deferred_bytes += operation.deferred_bytes;
  description_.operations += operation.kernel_calls;
  description_.streamed_bytes +=
      operand_bytes + operation.saved_bytes + operation.scratch_bytes + operation.streamed_bytes;
  description_.saved_bytes += operation.saved_bytes;
  // The gradients of the operands exist together, beside the kernel's temporaries.
  const int64_t gradient_bytes = operation.has_gradient_in_output ? input_bytes : operand_bytes;
  const int64_t temporaries = kernels_.temporaries() * std::max(operand_bytes, operation.saved_bytes);
  description_.scratch_bytes =
      std::max(description_.scratch_bytes,
               gradient_bytes + temporaries + operation.scratch_bytes + operation.collective_scratch_bytes);

  use(operation.weight);
  use(operation.bias);
  record_collectives(operation.forward_collective, operation.adapter_collective);
  record_collectives({}, operation.backward_collective);
  record_collectives({}, operation.backward_gather);
  at::Tensor output = activation(operation.output);
  if (operation.saves_output) {
    save(output);
  }
  if (operation.is_recomputable) {
    recomputable_.emplace_back(output, operand_bytes);
  }
  return output;
}

void CostTracer::record_collectives(const std::optional<Collective>& forward,
                                    const std::optional<Collective>& backward) {
  const auto runs = [&](const Collective& collective) {
    return tensor_.parts > 1 || collective.axis != parallel::Axis::tensor;
  };
  if (forward && runs(*forward)) {
    description_.forward_collectives.push_back(*forward);
  }
  if (backward && runs(*backward)) {
    description_.backward_collectives.insert(description_.backward_collectives.begin(), *backward);
  }
}

void CostTracer::within_backward(const std::function<void()>& operations, int64_t extra_bytes) {
  const BlockDescription before = description_;
  const std::vector<at::Tensor> saved = std::exchange(saved_, {});
  BlockDescription& now = description_;
  now.saved_bytes = now.scratch_bytes = 0;
  now.forward_collectives.clear();
  operations();

  int64_t scratch = now.saved_bytes + now.scratch_bytes + extra_bytes;
  for (const at::Tensor& own : std::exchange(saved_, saved)) {
    scratch += static_cast<int64_t>(own.nbytes());
  }
  now.scratch_bytes = std::max(before.scratch_bytes, scratch);
  const std::vector<Collective> moved = std::exchange(now.forward_collectives, before.forward_collectives);
  now.backward_collectives.insert(now.backward_collectives.begin(), moved.begin(), moved.end());
  now.saved_bytes = before.saved_bytes;
  now.weight_flops = before.weight_flops;
  now.deferred_bytes = before.deferred_bytes;
}

void CostTracer::consume(const at::Tensor& input) {
  if (input.scalar_type() != kernels::scalar_type(precision_)) {
    throw bad_input(
        "a layer was given a tensor of {}, but the model is in {}; convert it to the type of the block's "
        "inputs",
        c10::toString(input.scalar_type()), name_of(precision_));
  }
  if (operator_profiler_) {
    graphs_.push_back(with_backward({input}, activation({0}), nullptr));
  }
}

void CostTracer::use(ParameterRef parameter) {
  if (parameter) {
    buckets_.insert(parameters_.bucket_of(parameter));
  }
}

void CostTracer::exclude(const at::Tensor& tensor) {
  std::erase_if(saved_, [&](const at::Tensor& saved) { return saved.is_same(tensor); });
  if (operator_profiler_) {
    operator_profiler_->exclude(tensor);
  }
}

at::Tensor CostTracer::input(const Shape& shape) {
  description_.input_bytes += bytes(shape);
  return saved_.emplace_back(activation(shape));
}

at::Tensor CostTracer::weight(ParameterRef parameter) {
  if (!operator_profiler_) {
    throw bad_input("only a PlainBlock may use a weight directly; derive it from that");
  }
  use(parameter);
  const Shape shape = parameters_.shape(parameter);
  description_.streamed_bytes += bytes(shape);
  exclude(weights_.emplace_back(activation(shape)));
  return weights_.back();
}

// An output that is saved counts as the next block's input.
BlockDescription CostTracer::finish(const Values& outputs) {
  if (required_loss_.defined() &&
      !(outputs.contains(loss_value) && outputs.at(loss_value).is_same(required_loss_))) {
    throw bad_input("it must return what predict_tokens gives; to work with the loss, use vocabulary_loss");
  }
  for (const auto& [name, output] : outputs) {
    exclude(output);
    for (const at::Tensor& weight : weights_) {
      if (output.is_alias_of(weight)) {
        throw bad_input("its output \"{}\" is a view of a weight, which may be freed; clone it", name);
      }
    }
  }
  if (operator_profiler_) {
    operator_profiler_->add_to(description_);
  } else {
    for (const at::Tensor& saved : saved_) {
      description_.saved_bytes += static_cast<int64_t>(saved.nbytes());
    }
  }
  // A residual connection keeps a gradient of the inputs' size waiting while its branch runs.
  description_.scratch_bytes += 2 * description_.input_bytes;
  return description_;
}

at::Tensor CostTracer::activation(const Shape& shape) {
  if (operator_profiler_) {
    return with_backward({}, operator_profiler_->placeholder(shape, kernels::scalar_type(precision_)),
                         nullptr);
  }
  return at::empty(shape, at::TensorOptions(at::kMeta).dtype(kernels::scalar_type(precision_)));
}

void CostTracer::save_or_recompute(const at::Tensor& tensor) {
  const auto found =
      std::ranges::find_if(recomputable_, [&](const auto& entry) { return entry.first.is_same(tensor); });
  if (found == recomputable_.end()) {
    return save(tensor);
  }
  description_.recomputed_bytes += found->second;
}

void CostTracer::save(const at::Tensor& tensor) {
  if (std::ranges::none_of(saved_, [&](const at::Tensor& other) { return other.is_same(tensor); })) {
    saved_.push_back(tensor);
  }
}

}  // namespace braid
