// Measures the arithmetic and the memory of a `PlainBlock`'s LibTorch operations.
#pragma once

#include <memory>

#include "parallel/nn/block.h"

namespace braid {

/// Observes the LibTorch operations that this thread runs while it exists, with autograd recording.
class OperatorProfiler {
 public:
  OperatorProfiler();
  OperatorProfiler(const OperatorProfiler&) = delete;
  OperatorProfiler& operator=(const OperatorProfiler&) = delete;
  ~OperatorProfiler();

  /// Does not count this tensor's memory as saved, as it is counted elsewhere.
  void exclude(const at::Tensor& tensor);
  /// Adds the arithmetic so far. Memory that was allocated and is still held counts as saved for backward.
  void add_to(BlockDescription& description) const;

  struct Observations;

 private:
  std::unique_ptr<Observations> observations_;
};

}  // namespace braid
