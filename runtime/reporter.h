#pragma once

#include <optional>

#include "runtime/engine.h"
#include "runtime/planning/pilot.h"
#include "support/files.h"
#include "support/stopwatch.h"

namespace braid {

/// Tells people, on standard output, and scripts, in metrics.jsonl and the files beside it, how a run is
/// going.
class Reporter {
 public:
  /// One that says nothing, for every rank but the first.
  Reporter() = default;
  explicit Reporter(const std::filesystem::path& output_dir);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter();

  void start(const Job& job, const ModelSpec& spec, const Placement& placement, const Resources& resources,
             int64_t steps);
  void resume(int64_t step, const std::filesystem::path& checkpoint);
  struct Pause {
    double planning_seconds = 0;  ///< All of it, the switch included.
    double switch_seconds = 0;
  };

  void plan(int64_t step, const Decision& decision, Pause pause);
  /// The steps since the last decision have taken `seconds` each.
  void check(int64_t step, double seconds);
  void profile(const Navigator& navigator);
  void traces(int64_t step, const std::vector<Timeline>& measured, const std::vector<Timeline>& predicted);
  void step(const StepResult& result, const Plan& plan);
  void evaluation(int64_t step, double loss);
  void checkpoint(int64_t step, double pause_seconds, int64_t bytes);
  void finish(int64_t step);

 private:
  void say(const std::string& line);
  void show_progress(const StepResult& result);

  std::optional<File> metrics_;
  bool on_terminal_ = false;
  bool progress_is_showing_ = false;
  int world_ = 1;
  int64_t steps_ = 0;
  double predicted_seconds_ = 0;
  double step_seconds_ = 0;  // A moving mean.
  std::optional<Stopwatch> since_progress_;
  Stopwatch since_start_;
};

}  // namespace braid
