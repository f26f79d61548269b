#include "kernels/device.h"

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <span>

#include "kernels/cuda/cuda_kernels.h"
#include "kernels/cuda/libtorch.h"
#include "kernels/cuda/streams.h"
#include "support/error.h"
#include "support/units.h"

namespace braid::kernels {
namespace {

using cuda::check;

// Compute capabilities, times ten.
constexpr int oldest_capability = CUDART_VERSION >= 13000 ? 75 : 70;
constexpr int bf16_capability = 80;

// CUDA cannot say how much of the memory in use is this process's context, and how much is another's.
constexpr int64_t context_bytes = 512 * mebibyte;

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
  return properties;
}

// As nvidia-smi -L prints it.
std::string uuid_of(int index) {
  const cudaUUID_t uuid = properties_of(index).uuid;
  const auto part = [&](size_t start, size_t count) {
    return fmt::join(std::span(reinterpret_cast<const unsigned char*>(uuid.bytes) + start, count), "");
  };
  return fmt::format("GPU-{:02x}-{:02x}-{:02x}-{:02x}-{:02x}", part(0, 4), part(4, 2), part(6, 2), part(8, 2),
                     part(10, 6));
}

std::string why_none(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) {
    return "no NVIDIA driver is loaded (a container needs --gpus or --nv to see it)";
  }
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver supports CUDA {}.{}, but this braid was built with CUDA {}",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");  // An empty one hides every GPU.
  return fmt::format(R"(CUDA says "{}"{})",
                     cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status),
                     chosen != nullptr ? fmt::format(R"(, and CUDA_VISIBLE_DEVICES is "{}")", chosen) : "");
}

int64_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "read the GPU's free memory");
  return static_cast<int64_t>(free);
}

GpuProperties read_properties(int index, const cudaDeviceProp& properties) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, index), "describe a GPU");
    return static_cast<double>(value);
  };
  // The clocks are in kilohertz, and memory moves its bus's width twice in each of its cycles.
  return {.capability = properties.major * 10 + properties.minor,
          .multiprocessors = properties.multiProcessorCount,
          .clock_hertz = 1e3 * attribute(cudaDevAttrClockRate),
          .memory_bandwidth =
              2e3 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8};
}

class EventTimer final : public Timer {
 public:
  void stop() override { end_.emplace(cuda::compute_stream(), cuda::Event::Kind::timed); }
  double seconds() const override { return end_ ? end_->seconds_since(start_) : 0; }

 private:
  cuda::Event start_{cuda::compute_stream(), cuda::Event::Kind::timed};
  std::optional<cuda::Event> end_;
};

class Gpu final : public Device {
 public:
  Gpu(int index, const cudaDeviceProp& properties)
      : id_(cuda::select_device(index)),
        name_(properties.name),
        properties_(read_properties(index, properties)),
        has_bf16_(properties_.capability >= bf16_capability),
        total_bytes_(static_cast<int64_t>(properties.totalGlobalMem)),
        memory_bytes_(std::min(total_bytes_, free_bytes() + cuda::reserved_memory().bytes + context_bytes)),
        tuned_(/*has_flash_attention=*/has_bf16_) {}

  at::Device id() const override { return id_; }
  std::string name() const override { return name_; }
  GpuProperties gpu_properties() const override { return properties_; }

  bool supports(Precision precision) const override { return precision != Precision::bf16 || has_bf16_; }
  Precision fastest_precision() const override { return has_bf16_ ? Precision::bf16 : Precision::fp16; }
  const Kernels& kernels(Precision precision) const override {
    return precision == Precision::fp64 ? plain_ : tuned_;
  }

  // Only a copy from pinned memory returns at once. LibTorch keeps that memory until the copy has run.
  at::Tensor upload(const at::Tensor& tensor) const override {
    return tensor.pin_memory().to(id_, tensor.scalar_type(), /*non_blocking=*/true);
  }

  // LibTorch's own pinned memory is rounded up to a power of two, and is never given back.
  at::Tensor page_locked(const at::Tensor& tensor) const override {
    if (tensor.is_pinned()) {
      return tensor;
    }
    void* data = nullptr;
    check(cudaHostAlloc(&data, std::max<size_t>(1, tensor.nbytes()), cudaHostAllocDefault),
          "lock host memory for parallel.offload");
    return at::from_blob(
               data, tensor.sizes(), [](void* locked) { cudaFreeHost(locked); },
               at::dtype(tensor.scalar_type()))
        .copy_(tensor);
  }

  std::function<void()> start_download(const std::vector<at::Tensor>& from,
                                       const std::vector<at::Tensor>& to) const override {
    cuda::Event(cuda::compute_stream()).hold_back(downloads_.get());
    for (size_t i = 0; i < from.size(); ++i) {
      check(cudaMemcpyAsync(to[i].data_ptr(), from[i].const_data_ptr(), from[i].nbytes(),
                            cudaMemcpyDeviceToHost, downloads_.get()),
            "copy to the host");
    }
    return [held = from, ended = std::make_shared<cuda::Event>(downloads_.get())] {
      ended->hold_back(cuda::compute_stream());
    };
  }

  std::unique_ptr<Timer> start_timer() const override { return std::make_unique<EventTimer>(); }

  int64_t memory_bytes() const override { return memory_bytes_; }

  int64_t overhead_bytes() const override {
    return overhead_bytes_ =
               std::max<int64_t>(0, memory_bytes_ - free_bytes() - cuda::reserved_memory().bytes);
  }

  int64_t peak_bytes() const override { return overhead_bytes_ + cuda::reserved_memory().peak_bytes; }

  int64_t allocator_retries() const override { return cuda::reserved_memory().retries; }

  void cap_memory(int64_t bytes, bool /*strict*/) const override {
    cuda::cap_reserved_memory(
        std::clamp(static_cast<double>(bytes) / static_cast<double>(total_bytes_), 0.0, 1.0));
  }

  void trim_memory() const override { cuda::empty_cache(); }

 private:
  at::Device id_;
  std::string name_;
  GpuProperties properties_;
  bool has_bf16_;
  int64_t total_bytes_;
  int64_t memory_bytes_;
  mutable int64_t overhead_bytes_ = 0;  // As last measured: asking the driver is too slow for every step.
  cuda::Stream downloads_;
  Kernels plain_;
  CudaKernels tuned_;
};

}  // namespace

VisibleGpus visible_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    cudaGetLastError();
    return {.why_none = why_none(status)};
  }
  VisibleGpus gpus;
  for (int index = 0; index < count; ++index) {
    gpus.uuids.push_back(uuid_of(index));
  }
  return gpus;
}

std::unique_ptr<Device> open_gpu(int index) {
  const cudaDeviceProp properties = properties_of(index);
  if (properties.major * 10 + properties.minor < oldest_capability) {
    throw bad_input(
        "the {} has compute capability {}.{}, but this braid needs {}.{} or more; choose other GPUs with "
        R"(CUDA_VISIBLE_DEVICES, or set train.device = "cpu")",
        std::string(properties.name), properties.major, properties.minor, oldest_capability / 10,
        oldest_capability % 10);
  }
  return std::make_unique<Gpu>(index, properties);
}

}  // namespace braid::kernels
