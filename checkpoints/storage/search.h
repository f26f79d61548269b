// Finds the newest intact checkpoint in some storage, for any reader. checkpoints/resume.h applies it to a
// job.
#pragma once

#include "checkpoints/storage/catalog.h"
#include "checkpoints/storage/inspection.h"

namespace braid::checkpoints {

/// What a user's path refers to: a folder of checkpoints, or one checkpoint in its folder. Each node is a
/// site, which is right for shared storage too, as long as nothing is written.
struct Location {
  /// Collective. It is bad input if no node has the folder, or if `run` has no checkpoint there.
  Location(const std::filesystem::path& path, const std::optional<std::string>& run,
           const std::vector<std::string>& nodes, parallel::Communicator& group);

  /// That one checkpoint, or all of them, oldest first. Collective.
  std::vector<std::string> names() const;

  /// The same place for each of its runs, and then for the checkpoints whose run is unknown.
  std::vector<Location> by_run() const;
  /// Throws bad input if it holds several runs' checkpoints. `remedy` says how to choose.
  void require_one_run(const std::string& remedy = "Choose one with --run ID.") const;

  std::optional<std::string> name;
  StorageView storage;  ///< Narrowed to the run, if there is just one.
  std::vector<StoredRun> runs;
};

/// A checkpoint on node-local storage lacks shards, which nodes outside the group may have.
class OnOtherNodes : public AgreedError {
 public:
  explicit OnOtherNodes(const std::string& message) : AgreedError(ExitStatus::bad_input, message) {}
};

struct Search {
  std::optional<CheckpointInfo> found;
  const StorageView* storage = nullptr;  ///< The one that has it.
  std::string skipped;                   ///< What is wrong with newer ones, on indented lines.
  bool may_be_elsewhere = false;         ///< Their missing shards may be on other nodes.
};

/// The newest intact checkpoint, or else the one called `name`, from the first of the storages that has it.
/// One that is of a newer format, or that the system would not read, is an error, and is never skipped.
/// Collective.
Search newest_intact(const std::vector<const StorageView*>& storages, const std::optional<std::string>& name,
                     VerifyLevel verify_level);

/// The same for a location with one run, where it is bad input if the newest is not intact.
CheckpointInfo require_intact(const Location& location);

}  // namespace braid::checkpoints
