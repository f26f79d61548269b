// Groups for ranks that compute on GPUs. Each takes tensors on the rank's GPU, and passes tensors on the CPU
// to `host`, so that agreeing on something never waits for a GPU.
#pragma once

#include "parallel/comm/communicator.h"

namespace braid::parallel {

/// For ranks with a GPU each, which is the calling thread's. Collective over `host`, as is destroying the
/// group or one made from it. Waiting for a transfer holds back the GPU's later work, but not the caller.
///
/// It first tests the links. Each subgroup is connected as it is made, and keeps NCCL's buffers until it
/// ends. The group itself has none until its own first transfer on the GPU, in which all its ranks must take
/// part.
std::unique_ptr<Communicator> nccl_group(std::unique_ptr<Communicator> host, at::Device device);

/// For threads that share a GPU, which NCCL refuses. Every transfer is copied through the host.
std::unique_ptr<Communicator> staged_group(std::unique_ptr<Communicator> host);

}  // namespace braid::parallel
