// The stream and the NCCL communicators of one rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <deque>

#include "kernels/cuda/streams.h"
#include "parallel/comm/nccl/watchdog.h"
#include "support/range.h"

namespace braid::parallel {

/// One rank's use of NCCL, on the calling thread's GPU.
///
/// NCCL can deadlock if two communicators' kernels run on a GPU at once, or in different orders on different
/// GPUs. So all of a rank's transfers share one stream, and run in the order that the program's verifier has
/// proved. Two events tie each transfer to the compute stream: one before it, and one after.
class NcclSession {
 public:
  using Handle = std::shared_ptr<std::remove_pointer_t<ncclComm_t>>;

  /// Collective over those who have `id`, as is dropping the last copy of the result. The session must
  /// outlive that.
  Handle join(const ncclUniqueId& id, Share member, const NcclTask& task);

  /// Queues `calls` behind the compute so far and behind all earlier transfers. Returns a ticket to wait
  /// with.
  int64_t start(NcclTask task, std::vector<at::Tensor> buffers,
                c10::function_ref<ncclResult_t(cudaStream_t)> calls);
  /// Queues all later compute behind that transfer.
  void wait(int64_t ticket);

  void call(const NcclTask& task, c10::function_ref<ncclResult_t()> calls) { watchdog_.call(task, calls); }
  void throw_if_failed() const { watchdog_.throw_if_failed(); }

 private:
  struct Transfer {
    std::shared_ptr<const kernels::cuda::Event> ended;
    std::vector<at::Tensor> buffers;
  };

  void leave(ncclComm_t communicator, const NcclTask& task) noexcept;

  kernels::cuda::Stream stream_;
  std::deque<Transfer> unawaited_;
  int64_t awaited_ = 0;
  NcclWatchdog watchdog_;  // Last, so that a failed transfer is aborted before its buffers are freed.
};

}  // namespace braid::parallel
