#pragma once

#include <memory>

#include "parallel/nn/block.h"

namespace braid {

/// Watches the LibTorch operations that this thread runs while it exists, with autograd recording.
class OperatorProfiler {
 public:
  OperatorProfiler();
  OperatorProfiler(const OperatorProfiler&) = delete;
  OperatorProfiler& operator=(const OperatorProfiler&) = delete;
  ~OperatorProfiler();

  /// Does not count this tensor's memory as saved, as it is counted elsewhere.
  void exclude(const at::Tensor& tensor);
  /// Adds the arithmetic so far, and as saved, the memory that was made and is still held.
  void add_to(BlockDescription& description) const;

  struct Observations;

 private:
  std::unique_ptr<Observations> observations_;
};

}  // namespace braid
