#pragma once

#include <mutex>
#include <optional>

#include "runtime/autotune/plan_controller.h"
#include "runtime/engine/engine.h"
#include "runtime/metrics/log_copies.h"
#include "runtime/metrics/traced_step.h"
#include "support/stopwatch.h"

namespace braid {

/// Tells people, on standard output, and scripts, in metrics.jsonl and the files beside it, how a run is
/// going. The calls about checkpoints, and those that only print, may come from any thread.
class Reporter {
 public:
  /// One that says nothing, for every rank but the first.
  Reporter() = default;
  explicit Reporter(const std::filesystem::path& output_dir);
  Reporter(const Reporter&) = delete;
  Reporter& operator=(const Reporter&) = delete;
  ~Reporter();

  /// Has `begin_run` keep the run's history in this folder on every node.
  void keep_copies(const std::filesystem::path& output_dir) { copies_dir_ = output_dir; }
  /// Names the run in all later events. Collective.
  void begin_run(const RunFilter& run, Communicator& world);
  /// Gives other nodes' folders what has been recorded. Collective.
  void update_copies();

  void start(const Job& job, const ModelSpec& spec, const Placement& placement, const Resources& resources,
             int64_t steps);
  /// What was noticed as the job was read.
  void remarks(const Job& job);
  void restart();

  struct Resumed {
    int64_t step = 0;
    std::filesystem::path checkpoint;  ///< Empty at step 0.
    double seconds = 0;
    int64_t lost_steps = 0;  ///< They were trained after `step`, and not saved.
    std::vector<std::string> differences;
    std::string branch;  ///< Of the run, at that step.
  };

  void resume(const Resumed& resumed);

  struct Pause {
    double planning_seconds = 0;  ///< All of it, the switch included.
    double switch_seconds = 0;
  };

  void plan(int64_t step, const Decision& decision, Pause pause);
  /// The steps since the last decision have taken `seconds` each.
  void check(int64_t step, double seconds);
  void profile(const ClusterProfiler& profiler);
  /// Kept for the report, and if the user asked for it, for Perfetto too.
  void traces(const TracedStep& traced, bool is_asked_for);
  /// The back ends that attention has run on, if the device has a choice of them.
  void attention(const std::vector<std::string>& back_ends);
  void step(const StepResult& result, const Plan& plan);
  void evaluation(int64_t step, const Evaluation& result);
  /// `kept_step` is that of the last checkpoint from before it.
  void divergence(const StepResult& result, const LossTrend& trend, std::optional<int64_t> kept_step);

  struct Saved {
    int64_t step = 0;
    int64_t bytes = 0;
    double pause_seconds = 0;
    double seconds = 0;  ///< From the step boundary until it was durable.
    bool is_in_shared_dir = false;
    std::string branch;
  };

  void checkpoint(const Saved& saved);
  void failed_save(int64_t step, const std::string& cause);
  void stop(int64_t step, int signal, bool abandons_work);
  void finish(int64_t step);

  void note(const std::string& sentence);
  /// These two go to standard error.
  void warn(const std::string& message);
  void last_words(const std::string& message);

 private:
  void record(const char* event, const Json& fields);
  void complain(const std::string& line);
  void say(const std::string& line);
  void show_progress(const StepResult& result, bool is_kept);
  void watch_allocator(const StepResult& result);
  void show_breakdown(int64_t step, const Breakdown& parts);

  std::recursive_mutex mutex_;  // For the metrics and the terminal.
  std::optional<MetricsLog> metrics_;
  std::string run_;
  std::optional<std::filesystem::path> copies_dir_;
  std::optional<MetricsLogCopies> copies_;
  std::string uncopied_;
  bool counts_tokens_ = true;  // As its speed, instead of samples.
  bool saves_pause_ = false;
  bool has_fixed_scale_ = false;
  bool on_terminal_ = false;
  bool progress_is_showing_ = false;
  int world_ = 1;
  int64_t steps_ = 0;
  int64_t print_every_ = 0;
  int steps_with_retries_ = 0;
  double predicted_seconds_ = 0;
  double step_seconds_ = 0;  // A moving mean.
  std::optional<Stopwatch> since_progress_;
  Stopwatch since_start_;
};

}  // namespace braid
