// Finds the checkpoint that a job resumes from. runtime/resume/ checks it against the job, and loads it.
#pragma once

#include "checkpoints/manager.h"

namespace braid::checkpoints {

struct ResumePoint {
  /// Null if the job starts from step 0.
  const Manifest* manifest() const { return search.found ? &search.found->manifest : nullptr; }

  Search search;
  std::filesystem::path folder;
  std::optional<std::string> warning;  ///< If a newer checkpoint is damaged or missing.
  double search_seconds = 0;
};

/// The newest intact checkpoint of the manager's run, or the one that `--resume-from` names. It is bad input
/// if there are or were checkpoints, and none can be used. The metrics in `output_dir` say that `logged_step`
/// was saved. It changes nothing. Collective.
ResumePoint find_resume_point(CheckpointManager& manager, const StartOptions& start, int64_t logged_step,
                              const std::filesystem::path& output_dir);

}  // namespace braid::checkpoints
