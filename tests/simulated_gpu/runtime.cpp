// CUDA's runtime calls, and what stands in for kernels/cuda/libtorch.cpp.
#include <cuda_runtime_api.h>

#include <chrono>
#include <filesystem>
#include <thread>

#include "kernels/cuda/libtorch.h"
#include "simulated_gpu/machine.h"

using braid::simulated::Clock;
using braid::simulated::current_gpu;
using braid::simulated::current_index;
using braid::simulated::Gpu;
using braid::simulated::Machine;
using braid::simulated::machine;
using braid::simulated::shown_gpus;

struct CUevent_st {
  bool timed;
  Clock clock;
  std::chrono::steady_clock::time_point time;
  const Gpu* gpu;
};

namespace {

cudaError_t cuda_verdict() { return machine().fault.empty() ? cudaSuccess : cudaErrorLaunchFailure; }

bool exists(int index) { return index >= 0 && index < std::ssize(shown_gpus()); }

Clock& clock_of(cudaStream_t stream) { return stream != nullptr ? stream->clock : current_gpu().compute; }

}  // namespace

const char* cudaGetErrorString(cudaError_t status) {
  thread_local std::string text;
  const std::scoped_lock lock(machine().mutex);
  text = status == cudaErrorLaunchFailure ? machine().fault
         : status == cudaErrorNoDevice    ? "no CUDA-capable device is detected"
                                          : "error " + std::to_string(status);
  return text.c_str();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  // A test takes a node's GPUs away by making this file in its folder.
  *count = std::filesystem::exists("gpus-are-lost") ? 0 : static_cast<int>(shown_gpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  if (!exists(index)) {
    return cudaErrorInvalidDevice;
  }
  const int number = shown_gpus()[index];
  const Gpu& gpu = machine().gpus.at(number);
  *properties = {"simulated GPU",     {}, static_cast<size_t>(gpu.memory_bytes), gpu.capability / 10,
                 gpu.capability % 10, 72};
  properties->uuid.bytes[0] = static_cast<char>(0xF0 + number);
  return cudaSuccess;
}

// An A10's, as are its multiprocessors.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int index) {
  *value = name == cudaDevAttrClockRate ? 1'695'000 : name == cudaDevAttrMemoryClockRate ? 6'251'000 : 384;
  return exists(index) ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDevice(int* index) {
  *index = current_index();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) {
  if (!exists(index)) {
    return cudaErrorInvalidDevice;
  }
  current_index() = index;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::scoped_lock lock(machine().mutex);
  *total = current_gpu().memory_bytes;
  *free = current_gpu().free_bytes();
  return cuda_verdict();
}

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned /*flags*/) {
  *data = ::operator new(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) {
  ::operator delete(data);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const std::scoped_lock lock(machine().mutex);
  machine().start(current_gpu(), clock_of(stream),
                  {{.kind = braid::simulated::Call::Kind::download,
                    .from = {static_cast<std::byte*>(const_cast<void*>(from)), bytes},
                    .to = {static_cast<std::byte*>(to), bytes}}});
  return cuda_verdict();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = new CUstream_st{&current_gpu(), {}};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Machine::Lock lock(machine().mutex);
  machine().wait_for(lock, current_gpu(), clock_of(stream));
  return cuda_verdict();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const std::scoped_lock lock(machine().mutex);
  const bool ignored =
      stream == nullptr ? machine().compute_ignores_events : machine().transfers_ignore_events;
  if (!ignored) {
    clock_of(stream).advance_to(event->clock);
  }
  return cuda_verdict();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{flags != cudaEventDisableTiming, {}, {}, &current_gpu()};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Machine::Lock lock(machine().mutex);
  event->clock = clock_of(stream);
  if (event->timed) {
    machine().run_until(lock, [&] { return current_gpu().transfers_ended >= event->clock.transfers; });
  }
  event->time = std::chrono::steady_clock::now();
  return cuda_verdict();
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto& network = braid::simulated::network_folder();
  while (network && std::filesystem::exists(*network / "driver-locked")) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  const std::scoped_lock lock(machine().mutex);
  // Other processes may be waiting for what this one has queued.
  while (braid::simulated::network_folder() && braid::simulated::move_transfers(machine())) {
  }
  return event->gpu->transfers_ended >= event->clock.transfers ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Machine::Lock lock(machine().mutex);
  machine().wait_for(lock, current_gpu(), event->clock);
  return cuda_verdict();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->timed || !end->timed) {
    return cudaErrorInvalidResourceHandle;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

namespace braid::kernels::cuda {

// LibTorch sees one device, and the calling thread decides which GPU that is.
c10::Device select_device(int index) {
  cudaSetDevice(index);
  return {c10::kPrivateUse1, 0};
}

cudaStream_t compute_stream() { return nullptr; }

cublasHandle_t blas_handle() { return nullptr; }

Reserved reserved_memory() {
  const std::scoped_lock lock(machine().mutex);
  return {current_gpu().used_bytes, current_gpu().peak_bytes, current_gpu().allocator_retries};
}

void cap_reserved_memory(double fraction_of_gpu) {
  const std::scoped_lock lock(machine().mutex);
  current_gpu().cap_bytes =
      static_cast<int64_t>(fraction_of_gpu * static_cast<double>(current_gpu().memory_bytes));
}

void empty_cache() {}

}  // namespace braid::kernels::cuda
