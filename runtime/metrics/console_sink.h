#pragma once

#include "runtime/metrics/events.h"

namespace braid::runtime {

/// Shows events to a person: the progress line and notes on standard output, and warnings on standard error.
class ConsoleSink {
 public:
  ConsoleSink();
  ConsoleSink(const ConsoleSink&) = delete;
  ConsoleSink& operator=(const ConsoleSink&) = delete;
  ~ConsoleSink() { end_progress_line(); }

  void handle(const Event& event);

 private:
  void show(const Note& event);
  void show(const Warning& event);
  void show(const ExitMessage& event);
  void show(const TrainingStarted& event);
  void show(const Resumed& event);
  void show(const PlanChosen& event);
  void show(const PlanChecked& event);
  void show(const AttentionChosen& event);
  void show(const StepFinished& event);
  void show(const StepBrokenDown& event);
  void show(const StepTraced& event);
  void show(const Evaluated& event);
  void show(const LossDiverged& event);
  void show(const checkpoints::CheckpointSaved& event);
  void show(const checkpoints::CheckpointUploaded& event);
  void show(const checkpoints::Preempted& event);
  void show(const TrainingFinished& event);
  void show(const auto& /*event*/) {}

  void show_progress(const StepFinished& event);
  void print_line(const std::string& line);
  void end_progress_line();

  bool on_terminal_;
  bool progress_is_showing_ = false;
  bool saves_pause_ = false;
  TrainingStarted run_;
  int steps_with_retries_ = 0;
  double step_seconds_ = 0;  // These two are moving means.
  double step_tokens_ = 0;
  std::optional<Stopwatch> since_progress_;
  Stopwatch since_start_;
};

}  // namespace braid::runtime
