#include "kernels/device.h"

#include "kernels/cpu/cpu_kernels.h"
#include "kernels/cpu/memory_pool.h"
#include "kernels/cpu/product.h"
#include "support/machine.h"
#include "support/sanitizers.h"
#include "support/stopwatch.h"

namespace braid::kernels {
namespace {

class HostTimer final : public Timer {
 public:
  void stop() override { seconds_ = stopwatch_.seconds(); }
  double seconds() const override { return seconds_; }

 private:
  Stopwatch stopwatch_;
  double seconds_ = 0;
};

class Cpu final : public Device {
 public:
  at::Device id() const override { return at::kCPU; }
  std::string name() const override { return "CPU"; }

  bool supports(Precision /*precision*/) const override { return true; }
  Precision fastest_precision() const override {
    return cpu::has_fast_bf16() ? Precision::bf16 : Precision::fp32;
  }
  const Kernels& kernels(Precision precision) const override {
    return precision == Precision::fp64 ? plain_ : tuned_;
  }

  at::Tensor upload(const at::Tensor& tensor) const override { return tensor; }
  std::unique_ptr<Timer> start_timer() const override { return std::make_unique<HostTimer>(); }

  int64_t memory_bytes() const override { return usable_memory_bytes(); }
  int64_t overhead_bytes() const override {
    const int64_t now = resident_bytes() - memory_pool::usage().resident_bytes;
    // A sanitizer's own memory comes and goes by tens of MiB, which no plan should follow.
    static const int64_t first = now;
    return is_sanitized ? first : now;
  }

  int64_t peak_bytes() const override { return peak_resident_bytes(); }
  void cap_memory(int64_t bytes, bool strict) const override { memory_pool::set_cap(bytes, strict); }
  void trim_memory() const override { memory_pool::trim(); }

 private:
  Kernels plain_;
  CpuKernels tuned_;
};

}  // namespace

const Device& cpu_device() {
  static const Cpu cpu;
  return cpu;
}

}  // namespace braid::kernels
