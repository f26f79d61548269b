// The training loop.
#pragma once

#include "checkpoints/preemption.h"
#include "runtime/autotune/plan_switcher.h"
#include "runtime/metrics/step_tracer.h"
#include "runtime/startup.h"

namespace braid::runtime {

/// Trains a job to its end. If nodes are leaving, it only moves their checkpoints to the others. Collective.
void train(const config::JobFile& file, const checkpoints::StartOptions& start,
           parallel::Communicator& world);

/// One rank's part in a run of a job. Every call that is not const is collective.
class Trainer {
 public:
  /// Starts afresh, or from the newest checkpoint.
  Trainer(const config::JobFile& file, parallel::Communicator& host, Reporter& reporter,
          const checkpoints::StartOptions& start = {});

  int64_t step() const { return state_->train.progress.step; }
  bool finished() const { return step() >= steps_; }
  const Engine& engine() const { return *engine_; }

  /// If a decision is due, has the controller choose a plan, and switches to it. After a preemption signal,
  /// it saves and throws.
  void maybe_replan();

  struct Outcome {
    StepResult step;
    std::optional<Evaluation> validation;
  };

  /// Trains one step, then saves and evaluates if either is due. After a preemption signal, it saves and
  /// throws.
  Outcome advance();

 private:
  // All that the preemption thread uses.
  struct State {
    parallel::TrainState train;
    std::unique_ptr<const parallel::Layout> layout;
    parallel::LossTrend loss_trend;
    int64_t evaluated_step = -1;
    std::optional<checkpoints::Saver> saver;  // Empty if the job keeps no checkpoints.
  };

  Trainer(Startup startup, Reporter& reporter);

  StepResult train_step();
  void change_plan(const std::function<planner::Decision()>& decide);
  void check_skipped_steps(const StepResult& result);
  void check_divergence(const StepResult& result);
  void observe_speed(const StepResult& result);
  std::optional<Evaluation> save_and_evaluate(bool has_trained);
  Evaluation evaluate();
  void evaluate_base_model();
  void switch_to(State& state, const planner::Decision& decision);
  void start_engine(State& state, AppliedDecision& applied);
  void save_profile();
  void report_zones();
  void with_failure_handling(const std::function<void()>& work);
  void with_saver(const std::function<void(checkpoints::Saver&, const checkpoints::StateView&)>& use);
  checkpoints::StateView view() const;
  PlanSwitcher switcher();

  std::shared_ptr<const Session> session_;
  const config::Job& job_;
  parallel::Communicator& world_;
  Reporter& reporter_;
  int64_t steps_;
  Stopwatch since_start_;
  PlanController controller_;
  StepTracer tracer_;
  planner::Decision decision_;  // The one in force.
  std::string reported_zones_;
  int64_t skipped_in_a_row_ = 0;
  bool has_reported_attention_ = false;
  checkpoints::Guarded<State> state_;
  std::unique_ptr<Engine> engine_;                              // Null while the controller measures.
  std::unique_ptr<checkpoints::PreemptionHandler> preemption_;  // Null without checkpoint.grace.
};

}  // namespace braid::runtime
