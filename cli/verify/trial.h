// Runs a job under a given history of plans and resumes, and records all that must not depend on it.
#pragma once

#include "config/schema/job.h"
#include "parallel/train_state.h"
#include "support/random.h"

namespace braid::cli {

/// A stretch of steps under one plan.
struct Leg {
  parallel::Plan plan;
  int64_t last_step = 0;
  bool resumes = false;  ///< It starts from a checkpoint, not by a switch, and may have other ranks.
};

using Trial = std::vector<Leg>;

std::string to_string(const Trial& trial);

/// Any plan that is possible on that many ranks, with uneven cuts and all.
parallel::Plan random_plan(const ModelSpec& spec, int ranks, int64_t batch, RandomKey key);

/// Starts on `ranks` ranks, switches plan, and then resumes on another number of ranks, up to `most_ranks`.
/// There must be at least three steps.
Trial random_trial(const ModelSpec& spec, int ranks, int most_ranks, int64_t batch, int64_t steps,
                   RandomKey key);

/// Whole tensors are on the host, laid out as one rank would hold them.
struct Record {
  std::vector<double> losses;
  /// If the model has experts: each step's load-balancing loss, and its highest and lowest load.
  std::vector<double> routing;
  std::vector<double> grad_norms;
  std::vector<double> validation_losses;    ///< A classifier's are each followed by its accuracy.
  std::vector<parallel::Shards> gradients;  ///< By step. Frozen buckets have none.
  parallel::Shards weights;                 ///< At the end.
  int handovers = 0;                        ///< Switches and resumes.
  int exact_handovers = 0;                  ///< Those that left the state the same, bit for bit.
};

/// Collective over `world`, of which each leg uses the first ranks. Only rank 0's record is filled in. A
/// trial that resumes keeps its checkpoints in `scratch`, which all ranks must share, and then deletes it.
Record run_trial(config::Job job, const Trial& trial, const std::filesystem::path& scratch,
                 parallel::Communicator& world);

/// The run that trials are compared with: rank 0 alone, on the fastest plan that fits.
Record run_on_one_rank(config::Job job, int64_t steps, parallel::Communicator& world);

}  // namespace braid::cli
