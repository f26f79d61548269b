#include "kernels/cuda/libtorch.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>

#include "support/machine.h"

namespace braid::kernels::cuda {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

// The planner allows 2% for gaps between tensors. That holds only if segments can grow. Each call replaces
// all the settings, so the user's are given again, and last, so that they win.
void use_expandable_segments() {
  std::string settings = "expandable_segments:True";
  const std::string theirs = environment_variable("PYTORCH_CUDA_ALLOC_CONF")
                                 .value_or(environment_variable("PYTORCH_ALLOC_CONF").value_or(""));
  if (!theirs.empty()) {
    settings += "," + theirs;
  }
  c10::CachingAllocator::setAllocatorSettings(settings);
}

}  // namespace

c10::Device select_device(int index) {
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  c10::cuda::set_device(device.index());
  at::globalContext().lazyInitDevice(c10::kCUDA);
  static std::once_flag configured;
  std::call_once(configured, use_expandable_segments);
  // Sums stay in fp32, whatever the environment asks of LibTorch.
  at::globalContext().setAllowTF32CuBLAS(false);
  at::globalContext().setAllowTF32CuDNN(false);
  // Tensor ranks each run the convolutions that are not divided, and must get the same gradients.
  at::globalContext().setDeterministicCuDNN(true);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  return device;
}

cudaStream_t compute_stream() { return c10::cuda::getCurrentCUDAStream(); }

cublasHandle_t blas_handle() {
  cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
  cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  return handle;
}

Reserved reserved_memory() {
  const auto statistics = allocator::getDeviceStats(c10::cuda::current_device());
  const auto& reserved =
      statistics.reserved_bytes[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
  return {reserved.current, reserved.peak, statistics.num_alloc_retries};
}

void cap_reserved_memory(double fraction_of_gpu) {
  allocator::setMemoryFraction(fraction_of_gpu, c10::cuda::current_device());
}

void empty_cache() { allocator::emptyCache(); }

}  // namespace braid::kernels::cuda
