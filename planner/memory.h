#pragma once

#include "parallel/program.h"

namespace braid {

/// What the planner needs to know of a job, beyond its model.
struct Workload {
  int64_t batch = 1;
  int moments = 2;            ///< How many the optimizer keeps for each weight.
  int64_t process_bytes = 0;  ///< What a rank takes outside tensors: code, libraries and the transport.
};

/// One rank's memory at its peak.
struct MemoryUse {
  int64_t weights = 0;  ///< Master and working.
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t buffers = 0;  ///< Input, transfers in flight, kernels' working memory, and gaps between tensors.
  int64_t process = 0;

  int64_t total() const { return weights + gradients + optimizer + activations + buffers + process; }
  int64_t tensors() const { return total() - process; }
};

/// "weights 1.20 GiB, gradients ..."
std::string to_string(const MemoryUse& use);

/// The peak of the largest rank, found by walking the program that the executor would run.
MemoryUse step_memory(const Layout& layout, const Workload& workload);

/// The largest rank's master weights and moments.
int64_t state_bytes(const Layout& layout, const Workload& workload);

/// The peak of the largest rank while the state moves from one layout to the other.
int64_t switch_memory(const Layout& from, const Layout& to, const Workload& workload);

/// What the allocator and the kernels take on top of so many bytes of tensors.
int64_t allocator_slack(int64_t tensor_bytes);

}  // namespace braid
