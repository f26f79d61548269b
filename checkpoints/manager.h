// A job's checkpoint folders: saving to them, pruning them, and rewinding them for a resume.
#pragma once

#include "checkpoints/events.h"
#include "checkpoints/run_choice.h"
#include "checkpoints/storage/search.h"
#include "checkpoints/storage/store.h"

namespace braid::checkpoints {

/// The storage tiers that a job saves to: `checkpoint.dir`, and `checkpoint.shared_dir` if it has one. Every
/// call that is not const is collective over the saving channel, which one thread at a time may use.
class CheckpointManager {
 public:
  /// Takes the leases. `nodes` is by rank.
  CheckpointManager(const CheckpointConfig& config, const Generation& generation,
                    const std::vector<std::string>& nodes, parallel::Communicator& world,
                    CheckpointListener listener);

  /// Finds out which run the job is, and hides all others. It comes before any other call. Read the evidence
  /// only once the leases are held, as an earlier job may write metrics until then.
  void select_run(const RunEvidence& evidence, const StartOptions& start);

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

  /// Whether that step is complete in every tier.
  bool has(int64_t step) const;

  struct Request {
    Manifest manifest;
    parallel::Layout layout;
    ShardBuffers buffers;
    bool to_shared_dir = false;
    bool is_permanent = false;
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

  bool catch_up_on_rewinds(const Catalog& catalog, bool may_have_been_away);
  void set_aside_later(Store& store, int64_t step, bool must_succeed);
  void annotate(Store& store, int64_t step, const char* file, const std::string& text);
  void rank_by_validation(int64_t step, const ValidationLoss& validation);
  void copy_to_shared_dir(int64_t step);
  void report_excluded_sites();
  void repair(Store& store, const CheckpointInfo& found);

  std::unique_ptr<parallel::Communicator> group_;
  CheckpointListener emit_;
  CheckpointConfig config_;
  std::vector<std::string> nodes_;
  std::vector<Tier> tiers_;
  std::string settings_;  // The job's `settings_digest`.
  Run run_;
  std::set<int> reported_sites_;                            // As excluded.
  std::map<std::string, std::pair<double, int64_t>> best_;  // A loss and its step, by validation data.
  bool is_only_on_nodes_ = false;
  bool shared_dir_is_behind_ = false;
};

}  // namespace braid::checkpoints
