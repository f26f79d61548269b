#pragma once

#include <c10/util/FunctionRef.h>
#include <nccl.h>

#include <future>
#include <memory>
#include <thread>

#include "support/error.h"

namespace braid {

/// Watches a rank's communicators from a thread of its own. A transfer that fails on the network never ends,
/// and the rank may be waiting for it inside any CUDA call. So on the first error, the watchdog aborts them
/// all, which lets the GPU run on, and the rank's next call throws that error.
class NcclWatchdog {
 public:
  NcclWatchdog();
  NcclWatchdog(const NcclWatchdog&) = delete;
  NcclWatchdog& operator=(const NcclWatchdog&) = delete;
  ~NcclWatchdog();

  void watch(ncclComm_t communicator);
  /// Destroys an idle communicator, unless a failure has made it the watchdog's to abort.
  void destroy(ncclComm_t communicator);

  /// Makes NCCL calls, which no abort interrupts unless they are stuck. Their error fails the rank.
  void call(const char* action, c10::function_ref<ncclResult_t()> calls);

  void fail(const Error& error);
  void throw_if_failed() const;

 private:
  class Shared;

  std::shared_ptr<Shared> shared_;
  std::future<void> ended_;
  std::thread thread_;
};

}  // namespace braid
