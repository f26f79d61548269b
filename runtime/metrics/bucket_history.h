// A run's metrics in the bucket that has its checkpoints, where they outlive all of its machines.
//
// They are the objects history/RUN/TIME-ID.jsonl. Each process starts objects of its own, and replaces its
// last one with a longer version until that is full. A line may be in several.
#pragma once

#include <mutex>

#include "runtime/metrics/metrics_log.h"

namespace braid::runtime {

/// The lines of one run, or else of the run that logged last, each once and in the order of their times.
std::string read_bucket_history(const std::filesystem::path& folder, const std::optional<std::string>& run);

/// The step of the last event of that kind in the history of the run that logged last, or 0.
int64_t last_step_in_bucket_history(const std::filesystem::path& folder, std::string_view kind);

/// Any thread may call it.
class BucketHistory {
 public:
  /// The first `save` also takes the lines in `output_dir` that earlier processes did not get to save.
  BucketHistory(const std::filesystem::path& folder, std::filesystem::path output_dir, RunFilter run);

  /// It makes no request.
  void add(std::string_view lines);
  /// Makes all the lines so far durable, or throws.
  void save();

 private:
  std::string missed_lines() const;

  std::filesystem::path folder_;
  std::filesystem::path output_dir_;
  RunFilter run_;
  std::mutex adding_;
  std::string added_;
  std::mutex saving_;  // For the rest.
  bool has_caught_up_ = false;
  std::string object_;  // The name of the one that is not full yet.
  std::string lines_;   // Its content, and what is to follow.
  size_t saved_bytes_ = 0;
};

}  // namespace braid::runtime
