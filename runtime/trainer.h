#pragma once

#include "checkpoints/folder.h"
#include "runtime/identity.h"
#include "runtime/reporter.h"

namespace braid {

/// One rank's part in a run of a job. Every call is collective.
class Trainer {
 public:
  /// Starts afresh, or from the newest checkpoint. Bad input is found here, before any work is done.
  Trainer(Job job, Communicator& host, Reporter& reporter);

  int64_t step() const { return engine_->state().progress.step; }
  bool finished() const { return step() >= steps_; }
  const Engine& engine() const { return *engine_; }

  /// Lets the pilot decide, if a decision is due, and moves to the plan that it chooses.
  void replan();

  struct Outcome {
    StepResult step;
    std::optional<double> validation_loss;
  };

  /// Trains one step, then evaluates and saves if either is due.
  Outcome advance();

 private:
  Precision choose_precision(const std::optional<Manifest>& saved) const;
  void check_ranks_agree();
  Decision settle(Decision decision, TrainState* state, Plan current);
  std::optional<int> first_out_of_memory(const Decision& decision, TrainState* state);
  void cap_memory(const Decision& decision, bool strict) const;
  void adopt(const Decision& decision, TrainState state);
  StepResult train_step();
  void trace(const Laps& laps);
  void save();
  bool is_due(int64_t every) const { return finished() || (every > 0 && step() % every == 0); }

  Job job_;
  Placement placement_;
  const Device& device_;
  Communicator& world_;
  Reporter& reporter_;
  Resources resources_;
  std::unique_ptr<CheckpointFolder> checkpoints_;  // Null if the job keeps none.
  bool just_saved_ = false;
  std::unique_ptr<Model> model_;
  Datasets data_;
  Identity identity_;
  int64_t steps_ = 0;
  std::unique_ptr<Pilot> pilot_;
  std::unique_ptr<Engine> engine_;
};

/// Trains a job to its end.
void train(const Job& job, Communicator& world);

}  // namespace braid
