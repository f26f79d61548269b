// Which runs have checkpoints in some folders.
#pragma once

#include "checkpoints/storage/storage_view.h"

namespace braid::checkpoints {

/// A run, or one of its branches if there are several.
struct StoredRun {
  Run run;
  std::string name;  ///< For users: the run's id, or else the branch's.
  int64_t step = 0;  ///< The step, time and settings are those of its newest checkpoint.
  int64_t time = 0;
  std::string settings;
  /// Each output.dir that it has saved with, and the time and step of its last save there.
  std::map<std::string, std::pair<int64_t, int64_t>> output_dirs;
  std::set<std::string> entries;  ///< The names of its checkpoints' folders.
  std::set<std::string> sites;    ///< The sites that have any, if the storage has several.
};

/// A rewind to an earlier step with --resume-from or --restart, which abandons the run's later checkpoints.
/// Each site has a marker entry for the rewinds that it knows of, so that a node that was offline cannot
/// bring those checkpoints back.
struct Rewind {
  std::string name;  ///< Of the mark, without the run.
  std::string run;

  /// `settings` is the `settings_digest` of the job that rewinds. Collective.
  static Rewind to(int64_t step, const std::string& run, const std::string& settings,
                   parallel::Communicator& group);
  int64_t last_kept_step() const;
  /// Empty if the mark does not say.
  std::string settings() const;
  std::string mark() const { return name_with_run(name, run); }
};

/// It is identical on every rank.
struct Catalog {
  /// Reads all the manifests. The storages have one group, and are not narrowed to a run. Collective.
  static Catalog of(const std::vector<const StorageView*>& storages);

  /// The run with this id, without its branches. It need not have any checkpoints.
  Run run_called(const std::string& id) const;
  /// A run with its branches, from its `serialized` form.
  Run deserialize(const std::string& text) const;

  std::vector<StoredRun> runs;                ///< The one that saved last comes first.
  std::vector<StoredRun> continued_branches;  ///< One of `runs` shares all the checkpoints of each.
  std::vector<Rewind> rewinds;
};

/// Sets the `name` of each run.
void name_runs(std::vector<StoredRun>& runs);

/// The form in which workers pass a run on to the next generation of workers.
std::string serialized(const Run& run);

/// One indented line for each run.
std::string describe_runs(const std::vector<StoredRun>& runs);

/// The run that `--run` names. It is bad input if none of those in `folder` has that name.
const StoredRun& named_run(const std::vector<StoredRun>& runs, const std::string& name,
                           const std::string& folder);

}  // namespace braid::checkpoints
