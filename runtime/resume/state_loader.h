#pragma once

#include "runtime/resume/base_weights.h"
#include "checkpoints/manager.h"
#include "models/hugging_face/model_files.h"

namespace braid {

/// Where a run's first state comes from: the job's own checkpoint, another job's weights, a Hugging Face
/// folder, or the seed. No checkpoint is touched until `state`, so a job that is refused changes nothing.
class StateLoader {
 public:
  /// Collective. `manager` is null if the job keeps no checkpoints. It is bad input if there are or were
  /// some, and none can be used. All the arguments must outlive it.
  StateLoader(const Job& job, const Run& run, CheckpointManager* manager,
              const std::vector<std::string>& nodes, Communicator& world, Reporter& reporter);

  /// Of the checkpoint that is resumed, or null.
  const Manifest* saved() const { return search_.found ? &search_.found->manifest : nullptr; }
  /// Whether the first state needs no evaluation on that data, even if one is due.
  bool is_evaluated(const std::string& validation_data) const;

  struct Admission {
    Progress progress;
    LossTrend loss_trend;
    int64_t steps = 0;  ///< The job's length.
  };

  /// Checks that the job, as `now` describes it, may start from here, and says how far it has then come.
  Admission admit(const Manifest& now, const ModelSpec& spec, const JobData& data);
  /// What came with the weights in `model.weights`.
  const ModelFiles& inherited_files() const { return inherited_; }
  /// Of the Hugging Face weights that `admit` has opened, if any.
  std::string pretrained_fingerprint() const { return pretrained_fingerprint_; }
  /// For `Manifest::base_weights`. It is bad input if a resumed run began with others. Collective.
  std::string base_weights(const ModelSpec& spec) const;

  /// Collective.
  TrainState state(const Layout& layout, at::Device device);

 private:
  void find_checkpoint();
  void admit_resume(const CheckpointInfo& found, const Manifest& now, const JobData& data);
  int64_t lost_steps() const;
  void report_unsaved_run() const;
  std::string nothing_to_resume(std::optional<int64_t> reported) const;

  const Job& job_;
  Run run_;
  RunFilter own_lines_;
  CheckpointManager* manager_;
  const std::vector<std::string>& nodes_;
  Communicator& world_;
  Reporter& reporter_;
  Search search_;
  std::filesystem::path resumed_folder_;
  std::optional<SourceCheckpoint> source_checkpoint_;
  std::optional<HuggingFaceWeights> pretrained_;
  std::string pretrained_fingerprint_;
  Admission admission_;
  std::vector<std::string> differences_;
  std::vector<std::string> warnings_;
  ModelFiles inherited_;
  double search_seconds_ = 0;
};

}  // namespace braid
