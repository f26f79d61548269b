// All that comes before the first plan. Bad input is found here, before any work is done.
#pragma once

#include "config/job_file.h"
#include "runtime/resume/state_loader.h"

namespace braid::runtime {

struct Startup {
  std::shared_ptr<const Session> session;
  std::unique_ptr<checkpoints::CheckpointManager> checkpoints;  ///< Null if the job keeps none.
  std::unique_ptr<StateLoader> loader;
  checkpoints::Manifest base_manifest;  ///< What all of the run's checkpoints have in common.
  std::string validation_data;          ///< Identifies what the run is evaluated on.
  bool is_first_start = false;          ///< The run has neither a checkpoint nor a logged step.
};

/// Makes every file that this process creates no more readable than the job's data and starting weights. Call
/// it before writing anything for the job. Collective.
void keep_output_private(const config::Job& job, parallel::Communicator& world);

/// Places the ranks, finds the run's checkpoint, builds the model and opens the data. Collective.
Startup start_up(const config::JobFile& file, const checkpoints::StartOptions& start,
                 parallel::Communicator& host, Reporter& reporter);

/// The first part of a start: it places the ranks, and checks that they all have this job. Collective.
std::shared_ptr<Session> place_job(const config::Job& job, const checkpoints::StartOptions& start,
                                   parallel::Communicator& host);

/// The part of a start that sets the session's model and data. `saved` is the checkpoint that will be loaded,
/// if any. For an evaluation, all parameters are frozen, so they get no master copy, gradient or moments.
/// Returns the job's description, for its manifests. Collective.
checkpoints::Manifest open_model_and_data(Session& session, const checkpoints::Manifest* saved,
                                          parallel::Purpose purpose);

AutotuneConfig autotune_config(const config::Job& job, const Model& model, bool is_recovery = false,
                               bool is_resumed = false);

/// Reports what is about to be trained for `steps` steps, and on what.
void announce(const Session& session, int64_t steps, Reporter& reporter);

/// What tells the job's run from others in its checkpoint folders. Collective. `nodes` is by rank.
checkpoints::RunEvidence run_evidence(const config::Job& job, const std::vector<std::string>& nodes,
                                      parallel::Communicator& world);

}  // namespace braid::runtime
