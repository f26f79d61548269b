// Assigns a batch's samples to replicas and micro-batches.
#pragma once

#include "parallel/plan/length_profile.h"
#include "parallel/plan/plan.h"

namespace braid::parallel {

/// Places in a global batch.
using Samples = std::vector<int64_t>;

struct Assignment {
  /// By replica and micro-batch. Every replica has the same number of micro-batches, and some may be empty.
  std::vector<std::vector<Samples>> samples;
  /// The arithmetic of the slowest replica, relative to what the planner expects of a step.
  double work = 1;

  int micro_batch_count() const { return static_cast<int>(samples.front().size()); }
};

/// Consecutive ranges of `samples` equal samples, in `count` micro-batches.
Assignment assign_by_count(const Plan& plan, int64_t samples, int count);

/// Gives each replica its share of the cost, and each of its micro-batches an equal part of that. A batch
/// that does not fit in the plan's number of micro-batches gets more. `batch` is the size of a full batch.
/// It is deterministic, so every rank computes the same.
Assignment assign_by_cost(const Plan& plan, int64_t batch, const LengthProfile& profile,
                          const std::vector<Lengths>& samples);

/// How many micro-batches show the peak of memory of any step.
int micro_batches_to_peak(const ModelSpec& spec, const Plan& plan, int64_t batch);

}  // namespace braid::parallel
