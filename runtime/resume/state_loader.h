#pragma once

#include "checkpoints/resume.h"
#include "models/hugging_face/model_files.h"
#include "models/hugging_face/peft.h"
#include "runtime/engine/session.h"
#include "runtime/metrics/reporter.h"
#include "runtime/resume/base_weights.h"
#include "runtime/resume/saved_weights.h"

namespace braid::runtime {

/// What a job's checkpoint folders and metrics hold of its run.
struct EarlierRun {
  checkpoints::Run run;
  checkpoints::ResumePoint resume;
  int64_t trained_step = 0;     ///< The run's last, as the metrics have it.
  int64_t step_of_any_run = 0;  ///< The same, for whichever run wrote last.
};

/// How far a run has come at its start.
struct StartingPoint {
  parallel::Progress progress;
  parallel::LossTrend loss_trend;
  int64_t steps = 0;  ///< The job's length.
};

/// Gives a run its first state: from the job's own checkpoint, another job's weights, a Hugging Face folder,
/// or the seed. No checkpoint is changed until `load`, so a job that is refused changes nothing.
class StateLoader {
 public:
  /// Collective. `manager` is null if the job keeps no checkpoints. The arguments must outlive it.
  StateLoader(const Session& session, EarlierRun earlier, checkpoints::CheckpointManager* manager,
              Reporter& reporter);

  /// Checks that the job, as `now` describes it, may start from here. It needs the session's model and data.
  void check(const checkpoints::Manifest& now);
  const StartingPoint& starting_point() const { return point_; }

  /// Whether the first state needs no evaluation on that data, even if one is due.
  bool is_evaluated(const std::string& validation_data) const;
  /// What came with the weights in `model.weights`.
  const models::ModelFiles& inherited_files() const { return inherited_; }
  /// Of the Hugging Face weights that `check` has opened, if any.
  std::string pretrained_fingerprint() const { return pretrained_fingerprint_; }
  /// Fills in the manifest's `base_weights` and `frozen`. It is bad input if a resumed run began with other
  /// weights, or if its frozen ones cannot be found. Collective.
  void describe_base(checkpoints::Manifest& manifest) const;

  /// The files that the checkpoint which is resumed embeds, if there is one. Collective.
  FileSet resumed_files() const;

  /// Only reads the state's tensors. Collective.
  parallel::TrainState read_state(const parallel::Layout& layout) const;
  /// Reads the state, and makes its checkpoint the newest. Collective.
  parallel::TrainState load(const parallel::Layout& layout);

 private:
  void check_resume(checkpoints::Manifest saved, const checkpoints::Manifest& now);
  void require_same_frozen(const checkpoints::Manifest& saved) const;
  std::string base_identity(const std::vector<checkpoints::FrozenSource>& found) const;
  checkpoints::FrozenSource first_source_of(int index,
                                            const std::vector<checkpoints::FrozenSource>& inherited,
                                            const std::string& identity) const;
  std::vector<checkpoints::FrozenSource> first_frozen_sources(
      const std::vector<checkpoints::FrozenSource>& inherited, const std::string& identity) const;
  void read_first_weights(parallel::TrainState& state, const parallel::Layout& layout) const;
  bool is_in_base(const ParameterSpec& parameter) const;
  void report_start(double seconds) const;

  const Session& session_;
  const config::Job& job_;
  EarlierRun earlier_;
  checkpoints::CheckpointManager* manager_;
  Reporter& reporter_;
  std::optional<SourceCheckpoint> source_checkpoint_;
  std::optional<SavedWeights> saved_weights_;  // Of that, or of the checkpoint that is resumed.
  std::optional<models::HuggingFaceWeights> pretrained_;
  std::string pretrained_fingerprint_;
  std::optional<models::PeftAdapter> adapter_;
  models::ModelFiles inherited_;
  StartingPoint point_;
  std::vector<std::string> differences_;
  bool is_read_differently_ = false;
};

}  // namespace braid::runtime
