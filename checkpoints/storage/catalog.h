// Which runs have checkpoints in some folders.
#pragma once

#include "checkpoints/storage/storage.h"

namespace braid {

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
  std::set<std::string> sites;    ///< Those that have any, if the storage has several.
};

/// A user's going back to a step, which gives up all of the run that came after. Each site has a mark for
/// those that it knows of, so that a node that was away cannot bring back what was given up.
struct Rewind {
  std::string name;  ///< Of the mark, without the run.
  std::string run;

  /// `settings` is the `settings_digest` of the job that goes back. Collective.
  static Rewind to(int64_t step, const std::string& run, const std::string& settings, Communicator& group);
  int64_t last_kept_step() const;
  /// Empty if the mark does not say.
  std::string settings() const;
  std::string mark() const { return name_with_run(name, run); }
};

/// Every rank has the same.
struct Catalog {
  /// Reads all the manifests. The storages have one group, and are not narrowed to a run. Collective.
  static Catalog of(const std::vector<const Storage*>& storages);

  /// Without its branches. It need not have any checkpoints.
  Run run_called(const std::string& id) const;
  /// With them, from its `serialized` form.
  Run deserialize(const std::string& text) const;

  std::vector<StoredRun> runs;                ///< The one that saved last comes first.
  std::vector<StoredRun> continued_branches;  ///< One of `runs` shares all the checkpoints of each.
  std::vector<Rewind> rewinds;
};

/// Gives each its `name`.
void name_runs(std::vector<StoredRun>& runs);

/// How a run's workers pass it on to their successors.
std::string serialized(const Run& run);

/// An indented line for each.
std::string describe_runs(const std::vector<StoredRun>& runs);

/// The run that `--run` names. It is bad input if none of those in `folder` has that name.
const StoredRun& named_run(const std::vector<StoredRun>& runs, const std::string& name,
                           const std::string& folder);

}  // namespace braid
