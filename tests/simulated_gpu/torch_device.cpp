// Makes the simulated GPU a device of LibTorch's. Its operations run on the CPU, but as under CUDA, mixing in
// a tensor from the host is an error, and reading a value back makes the host wait.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <set>

#include "simulated_gpu/machine.h"

namespace braid::simulated {
namespace {

using at::Tensor;

const c10::Device device(c10::kPrivateUse1, 0);

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes == 0 ? nullptr : simulated::allocate(bytes);
    return {data, data, &release, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Pinned memory is known by its deleter.
class PinnedAllocator final : public c10::Allocator {
 public:
  static void unpin(void* data) { std::free(data); }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::malloc(bytes);
    return {data, data, &unpin, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

DeviceAllocator device_allocator;
PinnedAllocator pinned_allocator;

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return device.type(); }
  c10::Device exchangeDevice(c10::Device /*other*/) const override { return device; }
  c10::Device getDevice() const override { return device; }
  void setDevice(c10::Device /*other*/) const override {}
  void uncheckedSetDevice(c10::Device /*other*/) const noexcept override {}
  c10::Stream getStream(c10::Device /*other*/) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

const bool registered = [] {
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(device.type(), &device_allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

// The copies by which an operation runs on the CPU are not the program's own.
thread_local bool inside_operation = false;

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
             std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/,
             std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                     std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(type));
}

// Only the outputs of operations are resized, so nothing needs to be kept.
const Tensor& resize(const Tensor& x, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (x.sizes() != sizes) {
    const Tensor fresh = empty(sizes, x.scalar_type(), {}, {}, {}, format);
    x.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    x.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes(), fresh.strides(), 0);
  }
  return x;  // NOLINT(bugprone-return-const-ref-from-parameter): LibTorch fixes the signature.
}

void note_upload() {
  const std::scoped_lock lock(machine().mutex);
  Gpu& gpu = current_gpu();
  const bool is_downloading = !gpu.queue.empty() && !gpu.queue.back().empty() &&
                              gpu.queue.back().front().kind == Call::Kind::download;
  if (is_downloading && gpu.compute.transfers < gpu.transfers_started()) {
    ++gpu.uploads_beside_downloads;
  }
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!inside_operation) {
    compute_on({bytes_of(from), bytes_of(to)});
    count_traffic("copy", {bytes_of(from), bytes_of(to)});
    if (from.is_cpu()) {
      note_upload();
    }
    const bool is_pinned = from.storage().data_ptr().get_deleter() == &PinnedAllocator::unpin;
    if (to.is_cpu() || (from.is_cpu() && !(non_blocking && is_pinned))) {
      wait_for_compute();
    }
  }
  if (to.numel() > 0) {
    as_host_memory(to).copy_(as_host_memory(from));
  }
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), false);
}

std::vector<Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensorList()) {
    return value.toTensorVector();
  }
  return value.isTensor() && value.toTensor().defined() ? std::vector{value.toTensor()}
                                                        : std::vector<Tensor>();
}

void run_on_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  std::vector<Bytes> buffers;
  std::vector<Bytes> moved;
  for (size_t index = 0; index < arguments.size(); ++index) {
    for (const Tensor& x : tensors_in(arguments[index])) {
      TORCH_CHECK(!x.is_cpu() || x.dim() == 0, schema.name(),
                  " was given tensors on both the host and the GPU");
      buffers.push_back(bytes_of(x));
      if (!schema.arguments()[index].is_out()) {
        moved.push_back(bytes_of(x));
      }
    }
  }
  compute_on(buffers);
  static const std::set<std::string> reading_back = {"aten::_local_scalar_dense", "aten::equal",
                                                     "aten::masked_select", "aten::nonzero",
                                                     "aten::repeat_interleave"};
  if (reading_back.contains(schema.name())) {
    wait_for_compute();
  }
  const torch::jit::Stack held(arguments.begin(), arguments.end());
  const auto restore =
      c10::make_scope_exit([before = std::exchange(inside_operation, true)] { inside_operation = before; });
  at::native::cpu_fallback(operation, stack, /*error_on_views=*/true);
  for (const c10::IValue& result : torch::jit::last(*stack, schema.returns().size())) {
    for (const Tensor& x : tensors_in(result)) {
      moved.push_back(bytes_of(x));
    }
  }
  if (schema.name() != "aten::addmm") {
    count_traffic(schema.name(), moved);
  }
}

}  // namespace

Bytes bytes_of(const Tensor& x) {
  if (x.is_cpu() || x.numel() == 0) {
    return {};
  }
  return {static_cast<std::byte*>(x.data_ptr()),
          at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize())};
}

Tensor as_host_memory(const Tensor& x) {
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("_copy_from", &copy);
  library.impl("_copy_from_and_resize", &copy_and_resize);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("unfold", &at::native::unfold);
  library.impl("view", &at::native::view);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  for (const char* name : {"constant_pad_nd", "convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace braid::simulated
