// Which run a start belongs to, when a folder may hold the checkpoints of several.
#pragma once

#include "checkpoints/checkpoint_config.h"
#include "checkpoints/storage/catalog.h"

namespace braid::checkpoints {

/// A step that the metrics record.
struct LoggedStep {
  int64_t step = 0;
  double time = 0;  ///< Of the event, in Unix seconds.
  std::string run;
  std::string branch;  ///< Only saves and resumes name it.
};

/// The last step that each node's metrics record as trained, and as saved. The latest comes first.
struct LoggedProgress {
  std::vector<LoggedStep> steps = std::vector<LoggedStep>(1);
  std::vector<LoggedStep> saves = std::vector<LoggedStep>(1);
};

/// What identifies a job's run.
struct RunEvidence {
  std::string settings;    ///< The job's `settings_digest`.
  std::string output_dir;  ///< As manifests give it.
  LoggedProgress logged;
};

/// The run that the job continues, or that `--restart` gives up. Empty if there is none. It is bad input if
/// there are some, and the evidence does not point to just one. `folder` is for messages. Collective.
std::optional<Run> earlier_run(const Catalog& catalog, const RunEvidence& evidence, const StartOptions& start,
                               const std::string& folder, parallel::Communicator& group);

/// Creates a run, whose id is the same on both sides of a network partition. Collective.
Run new_run(const Generation& generation, parallel::Communicator& group);

}  // namespace braid::checkpoints
