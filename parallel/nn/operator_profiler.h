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

  /// Zeros that stand for the result of a layer which counts its own work. Their memory counts while it is
  /// held, but the system provides none of it unless it is written to.
  at::Tensor placeholder(const Shape& shape, at::ScalarType type);
  /// Does not count this tensor's memory as saved, as it is counted elsewhere.
  void exclude(const at::Tensor& tensor);
  /// Adds the arithmetic so far. Memory that was allocated and is still held counts as saved for backward.
  void add_to(BlockDescription& description) const;

  struct Observations;

 private:
  std::unique_ptr<Observations> observations_;
};

}  // namespace braid
