#include "parallel/nn/operator_profiler.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <string_view>

namespace braid {

struct OperatorProfiler::Observations {
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It also keeps the address from being used again.
    int64_t bytes = 0;
    bool is_new = false;
    bool counts = true;
  };

  void observe(const c10::IValue& value, bool is_new) {
    if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().has_storage()) {
      return;
    }
    const c10::Storage& storage = value.toTensor().storage();
    memories.try_emplace(
        storage.unsafeGetStorageImpl(),
        Memory{storage.getWeakStorageImpl(), static_cast<int64_t>(storage.nbytes()), is_new});
  }

  c10::AutoGradMode recording{true};
  at::CallbackHandle callback = 0;
  std::map<const c10::StorageImpl*, Memory> memories;
  double flops = 0;
};

namespace {

thread_local OperatorProfiler::Observations* current = nullptr;

// Every matrix product ends in one of a few operators. `depth` is the number of terms in each output's sum.
struct MatmulContext final : at::ObserverContext {
  int64_t depth = 0;
};

int64_t reduction_length(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
  if (name == "aten::mm" || name == "aten::bmm") {
    return inputs[0].toTensor().size(-1);
  }
  if (name == "aten::addmm" || name == "aten::baddbmm") {
    return inputs[1].toTensor().size(-1);
  }
  if (name == "aten::convolution") {
    return inputs[1].toTensor().numel() / inputs[1].toTensor().size(0);
  }
  if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    return 2 * inputs[1].toTensor().size(-2);
  }
  return 0;
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs()) {
    current->observe(input, /*is_new=*/false);
  }
  auto product = std::make_unique<MatmulContext>();
  product->depth = reduction_length(call.name(), call.inputs());
  return product;
}

void after(const at::RecordFunction& call, at::ObserverContext* context) {
  for (const c10::IValue& output : call.outputs()) {
    current->observe(output, /*is_new=*/true);
  }
  if (const int64_t depth = static_cast<MatmulContext*>(context)->depth;
      depth > 0 && !call.outputs().empty()) {
    current->flops += 2 * static_cast<double>(depth * call.outputs()[0].toTensor().numel());
  }
}

}  // namespace

OperatorProfiler::OperatorProfiler() : observations_(std::make_unique<Observations>()) {
  current = observations_.get();
  observations_->callback = at::addThreadLocalCallback(at::RecordFunctionCallback(&before, &after)
                                                           .needsInputs(true)
                                                           .needsOutputs(true)
                                                           .scopes({at::RecordScope::FUNCTION}));
}

OperatorProfiler::~OperatorProfiler() { at::removeCallback(observations_->callback); }

void OperatorProfiler::exclude(const at::Tensor& tensor) {
  observations_->observe(tensor, /*is_new=*/false);
  observations_->memories.at(tensor.storage().unsafeGetStorageImpl()).counts = false;
}

void OperatorProfiler::add_to(BlockDescription& description) const {
  description.flops += observations_->flops;
  int64_t largest = 0;
  for (const auto& [address, memory] : observations_->memories) {
    largest = std::max(largest, memory.bytes);
    if (!memory.is_new) {
      continue;
    }
    ++description.operations;
    description.streamed_bytes += 2 * memory.bytes;
    if (memory.counts && !memory.storage.expired()) {
      description.saved_bytes += memory.bytes;
    }
  }
  // An operation's backward has the gradient of its output, and computes those of two inputs.
  description.scratch_bytes = std::max(description.scratch_bytes, 3 * largest);
}

}  // namespace braid
