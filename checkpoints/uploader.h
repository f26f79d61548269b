// Copies a job's checkpoints to a `checkpoint.shared_dir` that is in a bucket. It has its own thread and
// channel, and reads the files that were saved, so a slow bucket delays neither training nor saves.
#pragma once

#include <atomic>
#include <future>

#include "checkpoints/events.h"
#include "checkpoints/storage/store.h"

namespace braid::checkpoints {

/// Every call that is not const is collective. All but `wait` need this rank to be idle.
class Uploader {
 public:
  struct Config {
    std::filesystem::path dir;
    bool keeps_best = true;
    LeaseTerms terms;
    CheckpointListener emit;
    SaveHistory save_history;
  };

  /// What the bucket should hold, besides all permanent checkpoints. The source must keep those steps
  /// meanwhile.
  struct Goal {
    std::optional<int64_t> newest;  ///< Of the source.
    bool wants_newest = false;      ///< If not, it is still copied if the last such copy failed.
    std::set<int64_t> best_steps;
    Annotations annotations;  ///< Of steps that the source may lack.
    std::optional<RetentionPolicy> retention;
    int64_t confirmed_step = 0;  ///< Only a checkpoint up to this one allows older ones to be pruned.
    bool copies_older = true;    ///< The permanent and best ones.
  };

  /// `source` is narrowed to the run, and has the group of the uploading channel. Without a `store`, it opens
  /// one when it first needs it. `intact_step` is known to be intact in that store.
  Uploader(Config config, StorageView source, std::optional<Store> store, std::optional<int64_t> intact_step);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  /// Cancels any work, which takes about a second.
  ~Uploader();

  /// Any thread may ask these two, about this rank.
  bool is_running() const { return is_running_; }
  bool is_taken_over() const;

  /// Works towards the goal in the background, and reports a failure as a warning.
  void start(Goal goal);
  void wait();

  /// The same work, now. It returns the cause, if the newest step is wanted and could not be copied.
  std::optional<std::string> run(const Goal& goal);

  /// Whether that step is intact in the bucket. It is false if the bucket cannot be read.
  bool is_known_to_hold(int64_t step);

  /// For a state that is not in the source. It returns the checkpoint's size.
  int64_t save(const Manifest& manifest, const parallel::Layout& layout, const ShardBuffers& buffers,
               bool is_permanent);
  /// Returns where the checkpoint now is, if this job has put it in the bucket.
  std::optional<std::filesystem::path> set_aside(int64_t step);

 private:
  Store& store();
  bool holds_intact(int64_t step);
  void copy(int64_t step);
  void copy_annotations(const Annotations& wanted);
  void copy_older(const Goal& goal, const Annotations& annotations);
  void prune(const Goal& goal);

  Config config_;
  StorageView source_;
  std::optional<Store> store_;
  std::atomic<const Store*> opened_ = nullptr;
  std::atomic<bool> was_refused_ = false;  // Another job had the lease.
  bool has_listed_ = false;
  Annotations stored_;  // Of each step that the bucket has had since it was opened.
  std::set<int64_t> intact_steps_;
  std::pair<int64_t, std::set<int64_t>> pruned_for_;  // The newest step, and the spared ones.
  bool is_behind_ = false;
  std::atomic<bool> is_running_ = false;
  std::stop_source cancellation_;
  std::future<void> work_;
};

}  // namespace braid::checkpoints
