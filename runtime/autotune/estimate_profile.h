// Describes a job's resources to the planner.
#pragma once

#include "planner/profiling.h"
#include "runtime/engine/resources.h"

namespace braid::runtime {

/// A running job's profile before anything is measured. Every rank gets the same.
inline planner::Profile survey(const Resources& resources, bool on_gpus, Precision precision) {
  planner::HardwareSurvey hardware{.on_gpus = on_gpus,
                                   .threads = resources.threads,
                                   .has_fast_bf16 = resources.fastest_precision == Precision::bf16,
                                   .spare_host_bytes = resources.spare_host_bytes};
  for (size_t rank = 0; rank < resources.nodes.size(); ++rank) {
    hardware.ranks.push_back({.node = resources.nodes[rank],
                              .machine = resources.machines[rank],
                              .device = resources.devices[rank],
                              .gpu = resources.gpus[rank],
                              .memory_bytes = resources.memory_bytes[rank],
                              .cores = resources.cores[rank]});
  }
  return planner::estimated_profile(hardware, precision);
}

}  // namespace braid::runtime
