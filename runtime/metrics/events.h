// Everything that a run reports. Each sink has an overload for the events that it shows.
#pragma once

#include <set>
#include <span>

#include "checkpoints/events.h"
#include "runtime/autotune/plan_controller.h"
#include "runtime/engine/evaluation.h"

namespace braid::runtime {

/// The launcher has started a new set of workers.
struct GenerationStarted {
  int64_t number = 0;
  std::string reason;
  std::set<std::string> nodes;
  int ranks = 1;
};

struct TrainingStarted {
  std::string family;
  int64_t parameters = 0;
  int64_t trained_parameters = 0;
  Precision precision = Precision::fp32;
  int64_t steps = 0;
  int64_t batch = 0;
  int ranks = 1;
  int nodes = 1;
  int threads = 1;                 ///< Of each rank.
  std::optional<std::string> gpu;  ///< Its name, if the ranks are on GPUs.
  bool counts_tokens = true;       ///< If a step has no `input_tokens`, its targets are its throughput.
  bool has_fixed_loss_scale = false;
  int64_t print_every = 0;
  bool prints_candidates = false;
};

/// `--restart` has given up the earlier steps.
struct Restarted {};

struct Resumed {
  int64_t step = 0;
  int ranks = 1;
  std::filesystem::path checkpoint;  ///< Empty at step 0.
  double seconds = 0;
  int64_t lost_steps = 0;  ///< They were trained after `step`, and not saved.
  std::vector<std::string> differences;
  std::string branch;  ///< Of the run, at that step.
};

struct PlanChosen {
  int64_t step = 0;  ///< The last before the plan takes effect.
  planner::Decision decision;
  double planning_seconds = 0;  ///< The whole pause, the switch included.
  double switch_seconds = 0;
};

/// Enough steps have run on a plan to compare with its prediction.
struct PlanChecked {
  int64_t step = 0;
  double predicted_seconds = 0;
  double seconds = 0;
};

/// The back ends that attention has run on, where the device has a choice.
struct AttentionChosen {
  std::vector<std::string> back_ends;
};

struct StepFinished {
  StepResult result;
  double epoch = 0;  ///< The passes over the training data so far.
  parallel::Plan plan;
  int ranks = 1;
  bool is_last = false;
  std::span<const ExpertLayerSpec> expert_layers;  ///< Those of the result's loads.
};

struct StepBrokenDown {
  int64_t step = 0;
  Breakdown seconds;
};

/// The traces that `output.trace_step` asks for are in `folder`.
struct StepTraced {
  int64_t step = 0;
  std::filesystem::path folder;
};

struct Evaluated {
  int64_t step = 0;  ///< Zero for the weights that a fine-tune starts from.
  Evaluation result;
};

struct LossDiverged {
  int64_t step = 0;
  double loss = 0;
  parallel::LossTrend trend;
  std::optional<int64_t> kept_step;  ///< Of the last checkpoint from before.
};

struct TrainingFinished {
  int64_t step = 0;
  std::filesystem::path metrics;
};

using Event =
    std::variant<Note, Warning, ExitMessage, GenerationStarted, TrainingStarted, Restarted, Resumed,
                 PlanChosen, PlanChecked, AttentionChosen, StepFinished, StepBrokenDown, StepTraced,
                 Evaluated, LossDiverged, checkpoints::CheckpointSaved, checkpoints::CheckpointUploaded,
                 checkpoints::CheckpointFailed, checkpoints::Preempted, TrainingFinished>;

}  // namespace braid::runtime
