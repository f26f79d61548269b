// CUDA's streams and events, as values.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

namespace braid::kernels::cuda {

/// Throws "CUDA could not `action`", unless the call succeeded.
void check(cudaError_t status, const char* action);

/// A stream that runs beside the default one, at a higher priority.
class Stream {
 public:
  Stream();
  cudaStream_t get() const { return stream_.get(); }
  void synchronize() const;

 private:
  std::unique_ptr<std::remove_pointer_t<cudaStream_t>, cudaError_t (*)(cudaStream_t)> stream_;
};

/// The point that a stream's queue has reached. It may be destroyed while the GPU still waits for it.
class Event {
 public:
  enum class Kind { ordering, timed };

  explicit Event(cudaStream_t stream, Kind kind = Kind::ordering);

  /// Makes later work on `stream` wait for this point, and returns at once.
  void hold_back(cudaStream_t stream) const;
  /// Whether the GPU has passed this point, or has failed. Any thread may ask, and none waits.
  bool is_reached() const;
  /// Waits for this point. Both events must be timed.
  double seconds_since(const Event& earlier) const;

 private:
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, cudaError_t (*)(cudaEvent_t)> event_;
};

}  // namespace braid::kernels::cuda
