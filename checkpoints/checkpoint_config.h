// A job's [checkpoint] table, and the flags that say where a run starts. docs/checkpoints.md explains them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "support/files.h"
#include "support/generation.h"

namespace braid::checkpoints {

enum class CheckpointStorage { automatic, shared, node_local };

struct CheckpointConfig {
  std::filesystem::path dir;
  int64_t every = 0;  ///< In steps. With none of these three, there is a save only at the end.
  std::optional<double> every_seconds;
  bool is_automatic = false;  ///< The time between saves follows from the time that they take.
  int64_t keep = 3;
  int64_t keep_every = 0;  ///< In steps.
  bool keep_best = true;
  CheckpointStorage storage = CheckpointStorage::shared;
  int replicas = 2;
  std::optional<std::filesystem::path> shared_dir;
  int64_t shared_every = 10;  ///< In saves.
  std::optional<double> grace_seconds;
  bool in_background = true;

  /// The folder that keeps the run's history, if either is in a bucket.
  std::optional<std::filesystem::path> bucket() const {
    if (shared_dir && is_in_bucket(*shared_dir)) {
      return shared_dir;
    }
    return is_in_bucket(dir) ? std::optional(dir) : std::nullopt;
  }

  /// A GPU also needs one to leave a step quickly.
  bool wants_snapshot(bool on_gpu) const {
    return in_background &&
           (every > 0 || every_seconds || is_automatic || keep_every > 0 || (on_gpu && grace_seconds));
  }
};

/// What the command line and the launcher say of where training starts. These are for one run, and so are not
/// in the file.
struct StartOptions {
  std::optional<int64_t> step;
  bool restarts = false;
  std::optional<std::string> run;            ///< Which one to resume.
  std::vector<std::string> allowed_changes;  ///< Some of "data", "seed" and "batch".
  Generation generation;
  bool is_elastic = false;
  FileLists data_files;

  bool allows(const char* change) const { return std::ranges::count(allowed_changes, change) > 0; }
};

}  // namespace braid::checkpoints
