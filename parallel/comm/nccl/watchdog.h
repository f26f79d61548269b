// Detects NCCL's errors and timeouts, and aborts its communicators.
#pragma once

#include <c10/util/FunctionRef.h>
#include <nccl.h>

#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "kernels/cuda/streams.h"
#include "support/error.h"

namespace braid::parallel {

/// Something that NCCL is asked to do, as an error would name it.
struct NcclTask {
  const char* action = "";  ///< "finish an all-reduce"
  std::vector<int> ranks;   ///< Those that take part, as the job numbers them.
  double timeout_seconds = 0;
};

/// Watches a rank's communicators from threads of its own. A transfer that fails on the network never ends,
/// one that is stalled does not even report an error, and the rank may be waiting for either inside any CUDA
/// call. So on the first error or timeout, the watchdog aborts them all, which lets the GPU run on, and the
/// rank's next call throws. If a timeout has not reached the rank some seconds later, the watchdog ends the
/// process.
class NcclWatchdog {
 public:
  NcclWatchdog();
  NcclWatchdog(const NcclWatchdog&) = delete;
  NcclWatchdog& operator=(const NcclWatchdog&) = delete;
  ~NcclWatchdog();

  void watch(ncclComm_t communicator);
  /// Destroys an idle communicator, unless a failure has made it the watchdog's to abort.
  void destroy(ncclComm_t communicator, const NcclTask& task);

  /// Makes NCCL calls, which no abort interrupts unless they are stuck. Their error, or timeout, fails the
  /// rank.
  void call(const NcclTask& task, c10::function_ref<ncclResult_t()> calls);
  /// Fails the rank unless the GPU reaches `ended` in time, counted from the end of the transfer before.
  void expect(NcclTask task, std::shared_ptr<const kernels::cuda::Event> ended);

  void fail(const Error& error);
  void throw_if_failed() const;

 private:
  class Shared;

  std::shared_ptr<Shared> shared_;
  std::future<void> ended_;
  std::thread thread_;
  std::jthread timekeeper_;
};

}  // namespace braid::parallel
