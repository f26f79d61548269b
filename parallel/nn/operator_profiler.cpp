#include "parallel/nn/operator_profiler.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <cstdlib>
#include <string_view>

#include "support/error.h"

namespace braid {

struct OperatorProfiler::Observations {
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It also keeps the address from being used again.
    int64_t bytes = 0;
    bool is_new = false;
    bool counts = true;
    bool is_placeholder = false;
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

// Every matrix product ends in one of a few operators, whose work follows from their shapes.
struct MatmulContext final : at::ObserverContext {
  int64_t depth = 0;     // The number of terms in each output's sum.
  int64_t products = 0;  // Or all the terms, where the output's size does not give them.
};

MatmulContext matmul_work(std::string_view name, c10::ArrayRef<const c10::IValue> inputs) {
  // The operator has yet to check its arguments.
  const auto size = [&](size_t input, int64_t axis) {
    const at::Tensor& tensor = inputs[input].toTensor();
    return tensor.dim() > (axis < 0 ? -axis - 1 : axis) ? tensor.size(axis) : 0;
  };
  const auto elements = [&](size_t input) { return inputs[input].toTensor().numel(); };
  MatmulContext work;
  if (name == "aten::mm" || name == "aten::bmm" || name == "aten::mv" || name == "aten::dot") {
    work.depth = size(0, -1);
  } else if (name == "aten::addmm" || name == "aten::baddbmm" || name == "aten::addmv") {
    work.depth = size(1, -1);
  } else if (name == "aten::addbmm") {
    work.depth = size(1, 0) * size(1, -1);
  } else if (name == "aten::convolution") {
    const int64_t filter = elements(1) / std::max<int64_t>(1, size(1, 0));
    const bool is_transposed = inputs[6].toBool();
    work.depth = is_transposed ? 0 : filter;
    work.products = is_transposed ? elements(0) * filter : 0;
  } else if (name == "aten::_scaled_dot_product_flash_attention_for_cpu") {
    work.depth = 2 * size(1, -2);
  } else if (name == "aten::mkldnn_rnn_layer") {
    work.products = size(0, 0) * size(0, 1) * (elements(1) + elements(2));
  }
  return work;
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs()) {
    current->observe(input, /*is_new=*/false);
  }
  return std::make_unique<MatmulContext>(matmul_work(call.name(), call.inputs()));
}

void after(const at::RecordFunction& call, at::ObserverContext* context) {
  for (const c10::IValue& output : call.outputs()) {
    current->observe(output, /*is_new=*/true);
  }
  const auto* work = static_cast<const MatmulContext*>(context);
  if (work == nullptr || call.outputs().empty()) {
    return;
  }
  const int64_t outputs = work->depth > 0 ? call.outputs()[0].toTensor().numel() : 0;
  current->flops += 2 * static_cast<double>(work->depth * outputs + work->products);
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

at::Tensor OperatorProfiler::placeholder(const Shape& shape, at::ScalarType type) {
  void* memory = std::calloc(std::max<int64_t>(1, element_count(shape)), c10::elementSize(type));
  if (memory == nullptr) {
    throw OutOfMemory(
        fmt::format("there is no memory for an activation of {} elements", element_count(shape)));
  }
  at::Tensor zeros = at::from_blob(memory, shape, [](void* data) { std::free(data); }, type);
  observations_->observe(zeros, /*is_new=*/true);
  observations_->memories.at(zeros.storage().unsafeGetStorageImpl()).is_placeholder = true;
  return zeros;
}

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
    if (!memory.is_placeholder) {
      ++description.operations;
      description.streamed_bytes += 2 * memory.bytes;
    }
    if (memory.counts && !memory.storage.expired()) {
      description.saved_bytes += memory.bytes;
    }
  }
  // An operation's backward has the gradient of its output, and computes those of two inputs.
  description.scratch_bytes = std::max(description.scratch_bytes, 3 * largest);
}

}  // namespace braid
