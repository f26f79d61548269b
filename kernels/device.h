// The interface to a CPU or a GPU: its memory, transfers and timers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "support/gpu_properties.h"

namespace braid::kernels {

/// Times the work that a device is given between its construction and `stop`, on the device's own clock.
class Timer {
 public:
  virtual ~Timer() = default;
  virtual void stop() = 0;
  /// Waits for that work to end.
  virtual double seconds() const = 0;
};

/// Where a rank keeps its tensors and computes. A GPU queues its work, so reading a value of its tensors
/// makes the host wait for all that came before.
class Device {
 public:
  virtual ~Device() = default;

  virtual at::Device id() const = 0;
  virtual std::string name() const = 0;
  bool is_gpu() const { return !id().is_cpu(); }
  virtual GpuProperties gpu_properties() const { return {}; }

  virtual bool supports(Precision precision) const = 0;
  virtual Precision fastest_precision() const = 0;
  virtual const Kernels& kernels(Precision precision) const = 0;

  /// A host tensor's values on this device, without waiting for it.
  virtual at::Tensor upload(const at::Tensor& tensor) const = 0;
  /// A tensor's values in pinned host memory, which this device copies to and from at full speed, and without
  /// waiting.
  virtual at::Tensor page_locked(const at::Tensor& tensor) const { return tensor; }
  /// Starts to copy contiguous tensors into page-locked ones, beside the work that follows. Calling the
  /// result queues all later work behind the copies. It holds `from` until it is destroyed.
  virtual std::function<void()> start_download(const std::vector<at::Tensor>& from,
                                               const std::vector<at::Tensor>& to) const {
    for (size_t i = 0; i < from.size(); ++i) {
      to[i].copy_(from[i]);
    }
    return [] {};
  }
  virtual std::unique_ptr<Timer> start_timer() const = 0;

  /// The memory that all the ranks on this device have between them.
  virtual int64_t memory_bytes() const = 0;
  /// What this process takes of it outside tensors, and the most that it has taken in all.
  virtual int64_t overhead_bytes() const = 0;
  virtual int64_t peak_bytes() const = 0;
  /// How often the allocator has had to empty its cache before it found memory.
  virtual int64_t allocator_retries() const { return 0; }
  /// Keeps this process's tensors within `bytes`. A CPU refuses to exceed that only if `strict`.
  virtual void cap_memory(int64_t bytes, bool strict) const = 0;
  /// Returns unused memory to the system.
  virtual void trim_memory() const = 0;
};

const Device& cpu_device();

/// The GPUs that this process may use, in CUDA's order, which honours `CUDA_VISIBLE_DEVICES`.
struct VisibleGpus {
  std::vector<std::string> uuids;
  std::string why_none;
};

VisibleGpus visible_gpus();

/// Makes one of them the calling thread's GPU.
std::unique_ptr<Device> open_gpu(int index);

}  // namespace braid::kernels
