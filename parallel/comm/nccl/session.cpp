#include "parallel/comm/nccl/session.h"

#include "kernels/cuda/libtorch.h"

namespace braid::parallel {

NcclSession::Handle NcclSession::join(const ncclUniqueId& id, Share member, const NcclTask& task) {
  // Making a communicator may wait for the whole GPU, and so must not overlap another's transfers.
  stream_.synchronize();
  // NCCL allocates outside LibTorch's cache, and cannot make it give memory back.
  kernels::cuda::empty_cache();
  ncclComm_t communicator = nullptr;
  call(task, [&] { return ncclCommInitRank(&communicator, member.parts, id, member.index); });
  watchdog_.watch(communicator);
  const NcclTask leaving{"disconnect", task.ranks, task.timeout_seconds};
  return {communicator, [this, leaving](ncclComm_t dropped) { leave(dropped, leaving); }};
}

// Leaving in good order waits for the peers. A rank that is failing cannot count on them, and aborts.
void NcclSession::leave(ncclComm_t communicator, const NcclTask& task) noexcept {
  if (std::uncaught_exceptions() > 0 || cudaStreamSynchronize(stream_.get()) != cudaSuccess) {
    watchdog_.fail(failure("NCCL was stopped by an earlier error"));
  }
  watchdog_.destroy(communicator, task);
}

int64_t NcclSession::start(NcclTask task, std::vector<at::Tensor> buffers,
                           c10::function_ref<ncclResult_t(cudaStream_t)> calls) {
  kernels::cuda::Event(kernels::cuda::compute_stream()).hold_back(stream_.get());
  call(task, [&] { return calls(stream_.get()); });
  const auto ended = std::make_shared<const kernels::cuda::Event>(stream_.get());
  watchdog_.expect(std::move(task), ended);
  unawaited_.push_back({ended, std::move(buffers)});
  return awaited_ + std::ssize(unawaited_);
}

void NcclSession::wait(int64_t ticket) {
  throw_if_failed();
  if (ticket <= awaited_) {
    return;
  }
  unawaited_[ticket - awaited_ - 1].ended->hold_back(kernels::cuda::compute_stream());
  // The transfers may still be running, but the allocator gives freed memory only to later compute.
  for (; awaited_ < ticket; ++awaited_) {
    unawaited_.pop_front();
  }
}

}  // namespace braid::parallel
