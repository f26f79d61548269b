// The save policy: when a run saves and prunes, and what it does on a preemption signal between steps.
#pragma once

#include <atomic>
#include <future>

#include "checkpoints/manager.h"
#include "support/stopwatch.h"

namespace braid::checkpoints {

/// A rank's state after a step, and before the next has changed it.
struct StateView {
  const parallel::TrainState& state;
  const parallel::Layout& layout;
  parallel::LossTrend loss_trend;
  bool evaluation_is_pending = false;
  bool is_final = false;
};

/// Decides when a run saves, and writes in the background where it can. Every call that is not const is
/// collective. One thread at a time may make them.
class Saver {
 public:
  /// `base_manifest` is what all the run's manifests have in common, with the number of the last save.
  /// `validation_data` identifies what it is evaluated on.
  Saver(Manifest base_manifest, std::string validation_data, std::unique_ptr<CheckpointManager> manager,
        parallel::Communicator& world, CheckpointListener listener);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// Lets a save that is under way end.
  ~Saver();

  /// From now on, saves copy the state and write it in the background.
  void reserve_snapshot(const StateView& view);
  /// Waits for the background, and frees that memory.
  void release_snapshot();

  /// Weights can be finite and still unusable, which only the next step shows. So older checkpoints are
  /// pruned only once that step has run, and this is called. If it diverges instead, `quarantine` sets the
  /// new checkpoint aside, and returns what to add to the error.
  void confirm_last_save(const parallel::LossTrend& trend);
  std::string quarantine(int64_t step);

  /// Exempts from pruning the newest checkpoint that is no later than `step`, and returns its step.
  std::optional<int64_t> keep_permanently(int64_t step);
  /// Adds the loss to this step's checkpoint. If it is the best so far and there is none, it starts a save.
  void record_validation(const StateView& view, double loss);

  /// Agrees on what has happened since the last call. On a preemption signal, it saves and throws. Otherwise,
  /// if `may_save` and a save is due, it starts one.
  void on_step_boundary(const StateView& view, bool may_save);
  /// Whether a background save may have run since the last `on_step_boundary`. All ranks say the same.
  bool is_busy() const { return is_busy_; }

  /// Returns true if `release_snapshot` would wait for a bucket. Only permanent and best saves then start
  /// until the release, so the caller should ask again after the next step.
  bool try_to_postpone_release();

  /// Saves the state, if it can. A failure is only recorded.
  void try_to_save(const StateView& view);

  /// These save the state, or throw, and release the job's folders. `stop` returns what to tell the
  /// user, if anything.
  void finish(const StateView& view);
  std::string stop(const StateView& view, int signal, bool abandons_work);

  /// How long a save may take. Any thread may ask.
  double expected_seconds() const { return expected_seconds_; }

 private:
  // Each is true if it is on any rank.
  struct BoundaryStatus {
    int signal = 0;
    bool is_saving = false;
    bool has_failed = false;
    bool is_taken_over = false;
    bool interval_has_passed = false;
    bool saves_to_bucket = false;
    bool is_awaiting_bucket = false;
    bool is_uploading = false;
    bool has_pending_upload = false;
  };

  BoundaryStatus agree_on_status();
  bool is_awaiting_bucket() const { return is_writing_ && manager_->saves_to_bucket(); }
  bool interval_has_passed() const;
  RetentionPolicy retention(std::optional<int64_t> last_good_step) const;
  CheckpointManager::Request request_for(const StateView& view, const Snapshot* snapshot = nullptr);
  void start_save(const StateView& view);
  void repair_one_older();
  std::vector<std::string> save_in_foreground(const StateView& view, bool uploads);
  void save_or_throw(const StateView& view, bool uploads);
  std::vector<std::string> write(const CheckpointManager::Request& request, const Stopwatch& began,
                                 std::optional<double> pause_seconds);
  void in_background(std::function<void()> task);
  void wait();

  CheckpointConfig config_;
  Manifest base_manifest_;
  std::string validation_data_;
  std::unique_ptr<CheckpointManager> manager_;
  parallel::Communicator& world_;
  std::unique_ptr<parallel::Communicator> channel_;
  CheckpointListener emit_;
  std::vector<int64_t> unrepaired_steps_;
  std::optional<Snapshot> snapshot_;
  Stopwatch since_save_;
  std::optional<int64_t> unconfirmed_step_;
  double lowest_validation_loss_;
  bool pruning_is_pending_ = false;
  bool has_trained_ = false;
  bool is_busy_ = false;
  bool saves_to_bucket_ = false;
  bool is_release_pending_ = false;
  int64_t saves_when_postponed_ = 0;
  bool is_postponed_ = false;  // A save was due while the last one was still on its way to a bucket.
  std::atomic<bool> is_writing_ = false;  // From the snapshot.
  std::atomic<double> expected_seconds_;
  double last_save_seconds_ = 0;
  std::atomic<double> automatic_interval_;
  std::atomic<bool> has_failed_ = false;  // In a way that ends the job.
  std::future<void> background_;          // The last task, which has first waited for those before it.
};

}  // namespace braid::checkpoints
