// The memory model: a rank's peak in a step, and in a switch of plans.
#pragma once

#include "parallel/plan/plan_fields.h"
#include "parallel/plan/program.h"
#include "planner/cost/topology.h"

namespace braid::planner {

/// A rank holds the samples of this step, and those of the next, which are prefetched.
inline constexpr int64_t batches_in_memory = 2;

/// One rank's memory at its peak.
struct MemoryUse {
  int64_t weights = 0;  ///< Master and working.
  int64_t gradients = 0;
  int64_t optimizer = 0;
  int64_t activations = 0;
  int64_t buffers = 0;  ///< Input, transfers in flight, kernels' working memory, and gaps between tensors.
  int64_t process = 0;
  int64_t limit = 0;      ///< What the rank may use.
  int64_t snapshot = 0;   ///< The copy of its part of the state that a background save writes.
  int64_t offloaded = 0;  ///< These two are of the host's memory, beside a GPU's.
  int64_t host_limit = INT64_MAX;

  int64_t total() const {
    return weights + gradients + optimizer + activations + buffers + snapshot + process;
  }
  int64_t tensors() const { return total() - process; }
  double fullness() const {
    const double on_device = static_cast<double>(total()) / static_cast<double>(limit);
    return offloaded <= host_limit
               ? on_device
               : std::max(on_device, static_cast<double>(offloaded) / static_cast<double>(host_limit));
  }
  bool fits() const { return total() <= limit && offloaded <= host_limit; }
};

/// "weights 1.20 GiB, gradients ..."
std::string to_string(const MemoryUse& use);

/// The memory that persists between steps on a rank that has these weights and takes `share` samples.
MemoryUse persistent_memory(const Workload& workload, const parallel::Plan& plan, RankWeights weights,
                            int64_t share);

/// A lower bound of that for any plan with these degrees, and this mean tensor degree.
int64_t least_persistent_bytes(const Workload& workload, const parallel::PlanConstraints& constraints,
                               const parallel::Plan& degrees, int tensor);

/// The peak of each of the topology's stage slots, found by simulating the program that the executor would
/// run.
std::vector<MemoryUse> step_memory(const Workload& workload, const Profile& profile,
                                   const PlanTopology& topology, const parallel::Layout& layout);

/// The master weights, moments and frozen weights on the device of each rank of a stage.
int64_t state_bytes(const Workload& workload, const parallel::Layout& layout, int stage);

/// The peak of the fullest rank while the state moves from one plan to another.
MemoryUse switch_memory(const Workload& workload, const Profile& profile, const parallel::Plan& from,
                        const parallel::Plan& to);

/// What the allocator and the kernels take on top of `tensor_bytes`.
int64_t allocator_slack(int64_t tensor_bytes);

}  // namespace braid::planner
