#pragma once

#include "runtime/autotune/plan_switcher.h"
#include "checkpoints/preemption.h"
#include "data/datasets/job_data.h"
#include "runtime/metrics/reporter.h"
#include "support/affinity.h"

namespace braid {

/// One rank's part in a run of a job. Every call is collective.
class Trainer {
 public:
  /// Starts afresh, or from the newest checkpoint. Bad input is found here, before any work is done.
  Trainer(Job job, Communicator& host, Reporter& reporter);

  int64_t step() const { return engine_->state().progress.step; }
  bool finished() const { return step() >= steps_; }
  const Engine& engine() const { return *engine_; }

  /// Has each plan's second step traced.
  void trace_for_report() { traces_for_report_ = true; }

  /// Lets the pilot decide, if a decision is due, and moves to the plan that it chooses.
  void replan();

  struct Outcome {
    StepResult step;
    std::optional<Evaluation> validation;
  };

  /// Trains one step, then evaluates and saves if either is due. After a signal, it saves and throws.
  Outcome advance();

 private:
  Manifest open_model_and_data(const Manifest* saved);
  StartupInfo startup_info(const Manifest* saved) const;
  Precision choose_precision(const Manifest* saved) const;
  void require_ranks_agree(const std::string& mine, const char* subject);
  PlanSwitcher switcher() const { return {*model_, job_, placement_, *controller_}; }
  void adopt(const Decision& decision, PlanGroups groups, TrainState state);
  StepResult train_step();
  void trace(const StepTimer& timer);
  void check_health(const StepResult& result);
  std::optional<Evaluation> close_step(bool has_trained);
  Evaluation evaluate();
  void saving_on_error(const std::function<void()>& work);
  void handle_signals();
  StateView view() const;

  Job job_;
  Placement placement_;
  const Device& device_;
  Communicator& world_;
  Reporter& reporter_;
  Resources resources_;
  std::optional<Pin> pin_;
  std::unique_ptr<Model> model_;
  JobData data_;
  int64_t steps_ = 0;
  int64_t evaluated_step_ = 0;
  LossTrend loss_trend_;
  int64_t skipped_in_a_row_ = 0;
  bool has_named_back_ends_ = false;
  bool traces_for_report_ = false;
  int64_t report_step_ = 0;
  std::unique_ptr<PlanController> controller_;
  std::unique_ptr<Engine> engine_;

  struct Resting {
    Layout layout;
    TrainState state;
  };

  std::unique_ptr<Resting> resting_;  // Between one engine and the next.
  StateLock state_lock_;              // Passed to change either of the two, or to use the saver.
  std::unique_ptr<Saver> saver_;      // Null if the job keeps no checkpoints.
  std::unique_ptr<PreemptionHandler> preemption_handler_;  // Null without checkpoint.grace.
};

/// Trains a job to its end, unless its generation is only there to hand over.
void train(const Job& job, Communicator& world);

}  // namespace braid
