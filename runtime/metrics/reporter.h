#pragma once

#include <mutex>

#include "runtime/metrics/bucket_history.h"
#include "runtime/metrics/console_sink.h"
#include "runtime/metrics/log_copies.h"

namespace braid::runtime {

/// Sends a run's events to its sinks: the console, and the metrics log, which writes JSONL and TensorBoard
/// files. Only the first rank has sinks.
class Reporter {
 public:
  /// One that reports nothing, and has the run write nothing to its output folder.
  Reporter() = default;
  explicit Reporter(const std::filesystem::path& output_dir, bool is_first_rank = true);

  /// The same on all ranks.
  bool is_silent() const { return !output_dir_; }

  /// Whether this rank is the one that writes to its node's output folder.
  bool writes_to_folder() const { return sinks_ || (copies_ && copies_->has_own()); }

  /// These may be called from any thread.
  void emit(const Event& event);
  checkpoints::CheckpointListener checkpoint_listener();

  /// Names the run in all later events, and gives every node's output folder the run's history. Collective.
  void begin_run(const RunFilter& run, parallel::Communicator& world);
  /// Keeps the run's history in a bucket too. It comes before `begin_run`. With `restores`, the output folder
  /// first gets what the bucket has.
  void keep_history_in(const std::filesystem::path& bucket, const RunFilter& run, bool restores);
  /// Makes the lines so far durable there, or throws. Any thread may call it.
  void save_history();
  /// The same, with a warning instead.
  void try_to_save_history();
  /// Copies the new lines of the metrics to the other nodes. Collective.
  void replicate();
  /// Flushes the metrics, and throws if they are kept nowhere.
  void finish(int64_t step);

 private:
  struct Sinks {
    explicit Sinks(const std::filesystem::path& output_dir) : log(output_dir, MetricsLog::Source::here) {}

    MetricsLog log;
    ConsoleSink console;
  };

  std::optional<std::filesystem::path> output_dir_;
  std::mutex mutex_;
  std::optional<Sinks> sinks_;
  std::string run_;
  std::optional<MetricsLogCopies> copies_;
  std::string uncopied_;
  std::optional<BucketHistory> bucket_history_;
};

}  // namespace braid::runtime
