// A description of a GPU that needs no CUDA headers.
#pragma once

namespace braid {

/// A GPU's properties, from its driver. All are zero for a CPU.
struct GpuProperties {
  int capability = 0;  ///< The compute capability, times ten.
  int multiprocessors = 0;
  double clock_hertz = 0;
  double memory_bandwidth = 0;  ///< In bytes a second.
};

}  // namespace braid
