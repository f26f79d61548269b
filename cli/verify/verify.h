#pragma once

#include "config/schema/job.h"
#include "parallel/comm/communicator.h"

namespace braid::cli {

struct VerifyOptions {
  int trials = 3;
  int64_t steps = 4;
  uint64_t seed = 0;
};

/// Checks that a job's result does not depend on the plan, by running its first steps under random plans
/// on `world` and on one rank. Collective. Rank 0 prints each result, and any difference is an error.
void verify(config::Job job, const VerifyOptions& options, parallel::Communicator& world);

}  // namespace braid::cli
