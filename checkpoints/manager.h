// A job's checkpoint folders: saving to them, pruning them, and rewinding them for a resume.
#pragma once

#include "checkpoints/events.h"
#include "checkpoints/run_choice.h"
#include "checkpoints/storage/search.h"
#include "checkpoints/storage/store.h"
#include "checkpoints/uploader.h"

namespace braid::checkpoints {

/// The storage tiers that a job saves to: `checkpoint.dir`, and `checkpoint.shared_dir` if it has one. Every
/// call that is not const is collective over the saving channel, which one thread at a time may use.
///
/// Once training starts, a `shared_dir` in a bucket belongs to an `Uploader`. Calls then only record what it
/// should hold, for `start_upload` or `finish_uploads`.
class CheckpointManager {
 public:
  /// Takes the leases. `nodes` is by rank. A job that is recovering leaves a `shared_dir` in a bucket for
  /// later, so that a slow one does not delay it.
  CheckpointManager(
      const CheckpointConfig& config, const Generation& generation, const std::vector<std::string>& nodes,
      parallel::Communicator& world, CheckpointListener listener, SaveHistory save_history = [] {});

  /// Finds out which run the job is, and hides all others. It comes before any other call. Read the evidence
  /// only once the leases are held, as an earlier job may write metrics until then.
  void select_run(const RunEvidence& evidence, const StartOptions& start);

  /// Opens the bucket that was left for later, which invalidates the `storages`. Returns false if none was.
  bool open_deferred_bucket();

  const CheckpointConfig& config() const { return config_; }
  const Run& run() const { return run_; }
  parallel::Communicator& group() const { return *group_; }
  std::vector<const StorageView*> storages() const;
  bool is_only_on_nodes() const { return is_only_on_nodes_; }
  /// As far as this rank knows. Any thread may ask.
  bool is_taken_over() const;

  /// Makes `resumed` the newest checkpoint, with all its replicas, by setting aside those after it. Without
  /// one, it sets aside all. `run` is `run()`, on the branch that the job takes from there.
  void rewind_to(const Search& resumed, const Run& run, bool is_asked_for);
  /// The older steps that may lack replicas, oldest first, and the repair of one of them.
  std::vector<int64_t> older_steps();
  void repair_older(int64_t step);
  /// Gives each intact checkpoint its replicas on the other nodes, newest first. It throws if they lack any
  /// of it.
  void drain_nodes(const std::vector<std::string>& leaving_nodes);

  /// Ends the start-up, by giving a `shared_dir` in a bucket to an `Uploader`. It invalidates the `storages`.
  void start_uploader();

  /// Any thread may ask these three, about this rank.
  bool is_uploading() const { return uploader_ && uploader_->is_running(); }
  bool has_pending_upload() const { return has_pending_upload_; }
  /// Whether `save` itself waits for a bucket.
  bool saves_to_bucket() const { return saves_to_bucket_; }

  /// Does nothing if an upload is under way on any rank.
  void start_upload();
  /// Returns the cause, if the newest step could not be uploaded.
  std::optional<std::string> finish_uploads(bool copies_older);

  /// For a job that will not train: `finish_uploads`, with the newest step that is on the disks. It is a
  /// failure if they have only a part of `saved_step`.
  std::optional<std::string> upload_from_disks(int64_t saved_step);

  /// Whether that step is complete in every tier but an uploader's.
  bool has(int64_t step) const;

  struct Request {
    Manifest manifest;
    parallel::Layout layout;
    ShardBuffers buffers;
    bool to_shared_dir = false;
    bool is_permanent = false;
    bool is_last = false;  ///< No training waits for it.
  };

  struct SaveResult {
    int64_t bytes = 0;  ///< Zero if it is durable nowhere new.
    bool is_in_shared_dir = false;
    std::vector<std::string> failures;
  };

  /// A failure in one tier does not keep the save from the other. It throws only `NonFiniteState`.
  SaveResult save(const Request& request);

  /// Of the checkpoints that have been evaluated on that data. Infinite if there is none.
  double lowest_validation_loss(const std::string& data) const;

  // These four report a failure as a warning.

  /// Copies the checkpoints with the lowest validation loss, so that they outlast the nodes.
  void copy_best_to_shared_dir();
  /// Deletes the checkpoints that `retention` does not keep. With `keep_best`, it also spares the checkpoint
  /// that has the lowest loss on each validation data.
  void prune(RetentionPolicy retention);
  void record_validation(int64_t step, const ValidationLoss& validation);
  /// Exempts from pruning the newest checkpoint that is no later than `step`, in each tier. It returns the
  /// newest of those, which the shared folder gets too.
  std::optional<int64_t> keep_permanently(int64_t step);

  /// Returns where the checkpoint now is, if it was saved.
  std::optional<std::filesystem::path> set_aside(int64_t step);

 private:
  struct Tier {
    Store store;
    bool is_shared_dir = false;
    std::optional<int64_t> newest;  // The last step that is known to be complete here.
    bool is_verified = false;       // This run has written it, or read all of it.
  };

  void open_shared_dir(const std::filesystem::path& dir);
  void save_to_bucket_instead(const Request& request, SaveResult& result);
  void save_history_before_writing(const Store& store);
  std::set<int64_t> best_steps() const;
  Uploader::Goal take_upload_goal();
  bool catch_up_on_rewinds(const Catalog& catalog, bool may_have_been_away);
  void set_aside_later(Store& store, int64_t step, bool must_succeed);
  void annotate(Store& store, int64_t step, const char* file, const std::string& text);
  void rank_by_validation(int64_t step, const ValidationLoss& validation);
  void rank_stored_steps(const StorageView& storage);
  void copy_to_shared_dir(int64_t step);
  void report_excluded_sites();
  void repair(Store& store, const CheckpointInfo& found);

  std::unique_ptr<parallel::Communicator> group_;
  std::unique_ptr<parallel::Communicator> upload_group_;  // If `shared_dir` is in a bucket.
  CheckpointListener emit_;
  SaveHistory save_history_;
  LeaseTerms terms_;
  CheckpointConfig config_;
  std::vector<std::string> nodes_;
  std::vector<Tier> tiers_;
  std::string settings_;  // The job's `settings_digest`.
  Run run_;
  std::set<int> reported_sites_;                            // As excluded.
  std::map<std::string, std::pair<double, int64_t>> best_;  // A loss and its step, by validation data.
  int64_t last_step_ = 0;                                   // That was resumed, or that a save was tried for.
  bool is_only_on_nodes_ = false;
  bool shared_dir_is_behind_ = false;
  std::unique_ptr<Uploader> uploader_;
  Uploader::Goal upload_goal_;
  std::optional<int64_t> step_in_bucket_;  // It was resumed or saved there, so the disks may lack it.
  std::set<int64_t> uploading_steps_;      // They are not pruned.
  std::atomic<bool> has_pending_upload_ = false;
  std::atomic<bool> saves_to_bucket_;
};

}  // namespace braid::checkpoints
