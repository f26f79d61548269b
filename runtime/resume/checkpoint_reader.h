// Finds a checkpoint for a command that only reads it, while a job may be saving and pruning in its folder.
#pragma once

#include "checkpoints/run_choice.h"
#include "checkpoints/storage/search.h"
#include "runtime/engine/session.h"

namespace braid::runtime {

/// It takes no lease and writes nothing. Every call that is not const is collective.
class CheckpointReader {
 public:
  /// The newest intact checkpoint of the job's run, if it has any, or of the run that `--run` names. It is
  /// bad input if the run has saved, and no checkpoint of it can be used.
  CheckpointReader(const Session& session, const checkpoints::RunEvidence& evidence);
  /// The checkpoint at `path`, or the newest in that folder, or in that output folder. There must be one.
  CheckpointReader(const Session& session, const std::filesystem::path& path);

  CheckpointReader(const CheckpointReader&) = delete;
  CheckpointReader& operator=(const CheckpointReader&) = delete;

  /// Null if the job has no checkpoint.
  const checkpoints::Manifest* manifest() const { return search_.found ? &search_.found->manifest : nullptr; }
  std::filesystem::path folder() const;
  /// What is wrong with any newer checkpoints, on indented lines.
  const std::string& skipped() const { return search_.skipped; }

  /// Runs `use`, which must be collective. If that fails while the job's checkpoints change, this one may
  /// have been pruned, so it moves on to the newest and runs `use` again.
  void read(
      const std::function<void(const checkpoints::CheckpointInfo&, const checkpoints::StorageView&)>& use);

 private:
  std::vector<const checkpoints::StorageView*> storages() const;
  std::vector<std::vector<int64_t>> steps() const;
  void find_newest();

  std::vector<checkpoints::StorageView> storages_;
  std::optional<std::string> name_;
  checkpoints::Search search_;
  std::vector<std::vector<int64_t>> steps_;  // Of each storage, before that search.
};

}  // namespace braid::runtime
