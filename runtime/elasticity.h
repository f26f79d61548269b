// What a job does for `braid launch`, besides training.
#pragma once

#include "config/schema/job.h"
#include "parallel/comm/communicator.h"

namespace braid::runtime {

/// Throws bad input unless the job can go on as nodes come and go, leaving it any of these numbers of ranks.
void require_elastic(const config::Job& job, const std::vector<int>& rank_counts);

/// What every node's copy of a job must have alike, by name. It reads the data.
std::map<std::string, std::string> identity_of(const config::Job& job,
                                               const checkpoints::StartOptions& start);

/// Moves the checkpoints off the generation's `leaving_nodes`, and to the bucket if it `uploads`. Collective.
void drain_nodes(const config::Job& job, const checkpoints::StartOptions& start,
                 parallel::Communicator& world);

}  // namespace braid::runtime
