#include "kernels/cuda/streams.h"

#include "support/error.h"

namespace braid::kernels::cuda {
namespace {

cudaStream_t make_stream() {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the streams' priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "make a stream");
  return stream;
}

cudaEvent_t make_event(Event::Kind kind) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event,
                                 kind == Event::Kind::timed ? cudaEventDefault : cudaEventDisableTiming),
        "make an event");
  return event;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw failure("CUDA could not {}: {}", action, cudaGetErrorString(status));
  }
}

Stream::Stream() : stream_(make_stream(), &cudaStreamDestroy) {}

void Stream::synchronize() const { check(cudaStreamSynchronize(get()), "finish a stream's work"); }

Event::Event(cudaStream_t stream, Kind kind) : event_(make_event(kind), &cudaEventDestroy) {
  check(cudaEventRecord(event_.get(), stream), "record an event");
}

void Event::hold_back(cudaStream_t stream) const {
  check(cudaStreamWaitEvent(stream, event_.get(), 0), "order two streams");
}

bool Event::is_reached() const { return cudaEventQuery(event_.get()) != cudaErrorNotReady; }

double Event::seconds_since(const Event& earlier) const {
  check(cudaEventSynchronize(event_.get()), "finish the work that was timed");
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "read a timer");
  return milliseconds / 1000.0;
}

}  // namespace braid::kernels::cuda
