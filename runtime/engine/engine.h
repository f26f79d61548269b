#pragma once

#include "parallel/nn/routing_totals.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/expert_metrics.h"
#include "runtime/engine/references.h"
#include "runtime/engine/updater.h"
#include "support/error.h"
#include "support/stopwatch.h"

namespace braid::runtime {

/// What a model reports beside its loss, such as DPO's "reward_margin". Each is a mean over the same targets.
using NamedMetrics = std::vector<std::pair<std::string, double>>;

/// A step's metrics. Every rank has the same values.
struct StepResult {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;
  double seconds = 0;
  std::optional<double> loss_scale;  ///< The one that this step used, in fp16.
  bool skipped = false;  ///< The scaled gradient overflowed, so the batch is used up without an update.
  int64_t samples = 0;
  int64_t targets = 0;
  double work = 1;         ///< Its arithmetic relative to an average step's, as samples differ in length.
  int64_t peak_bytes = 0;  ///< The largest rank's memory on its device, at its largest so far.
  int64_t allocator_retries = 0;  ///< In this step, on the rank that had the most.
  int64_t input_tokens = 0;       ///< Without padding. Zero unless the data is text.
  NamedMetrics metrics;
  /// The part of `seconds` that DPO's reference took, which only a first epoch needs.
  double reference_seconds = 0;
  ExpertLoads expert_loads;
};

/// The means over the targets of some samples.
struct Score {
  double loss = 0;
  std::optional<double> accuracy;  ///< Top-1, for a classifier.
  NamedMetrics metrics;
  int64_t samples = 0;
  int64_t targets = 0;
};

/// A loss or a gradient is not finite, or fp16 keeps overflowing.
class NumericalFailure : public AgreedError {
 public:
  explicit NumericalFailure(const std::string& message) : AgreedError(ExitStatus::failed, message) {}
};

struct EngineConfig {
  config::TrainConfig train;
  config::OptimizerConfig optimizer;
  bool shuffle = true;
  References* references = nullptr;  ///< For DPO.
  /// Without its adapters, the model is DPO's reference, so the engine can compute references that are
  /// missing.
  bool is_reference = false;
};

/// A step whose gradient is computed, and whose update is yet to be applied.
struct PendingStep {
  StepResult result;
  Update update;
  std::vector<int64_t> cursors;  ///< After its batch.
  Stopwatch began;
  int64_t earlier_allocator_retries = 0;
};

/// Trains a state under one plan. It is built from the model and the plan alone, so a start, a resume and a
/// switch all run this one constructor. Every call is collective.
class Engine {
 public:
  /// `state` and `groups` must be those of `layout`. The model, the state and the world must outlive the
  /// engine. It rearranges the state's memory, and after that changes the state only in `update`. If it
  /// runs out of memory, the state keeps its values, and the caller keeps the groups.
  Engine(const Model& model, const EngineConfig& config, parallel::Layout layout, parallel::TrainState& state,
         PlanGroups&& groups, parallel::Communicator& world);

  /// Runs forward and backward on the next batch, with gradient accumulation over its micro-batches, and
  /// waits for the device once. Bad data throws a `RankError`. The data must outlive the engine.
  PendingStep forward_backward(const data::Mix& data, StepHyperparameters hyperparameters, StepTimer* timer);
  /// Makes the next `forward_backward` confirm each transfer before it starts, which is slower. If a rank
  /// then runs out of memory, all throw `RankOutOfMemory`, and the engine must be retired. The state is
  /// unchanged.
  void guard_next_step() { guards_next_step_ = true; }
  /// The optimizer step, on the constructor's state. If it throws `NumericalFailure`, the state is unchanged.
  StepResult update(parallel::TrainState& state, const PendingStep& step, StepTimer* timer);

  /// Scores those `samples` of the concatenated sets, each once.
  Score evaluate(const std::vector<std::unique_ptr<Dataset>>& data, Range samples);

  /// Adds those of a batch of pairs to the config's references.
  void compute_references(const std::vector<data::Draw>& pairs);

  const parallel::Layout& layout() const { return layout_; }
  /// That of the last step, or before the first, that of a usual one.
  const parallel::Program& program() const { return *training_; }
  const parallel::TrainState& state() const { return state_; }
  /// Of the last step, before clipping, and times its loss scale.
  const parallel::Shards& gradients() const { return buffers_.gradients(); }

  /// How long this rank's last update took, for each weight that it holds. Nothing if there has been none.
  std::optional<double> update_seconds_per_element() const;

  /// Destroys an engine, and returns all its memory but the state to the system.
  static void retire(std::unique_ptr<Engine> engine, parallel::TrainState& state);

 private:
  const parallel::Program& program_for(parallel::Purpose purpose, int micro_batches);
  data::Batch load_batch(const std::vector<data::Draw>& draws);
  data::Batch take_batch(const std::vector<data::Draw>& draws);
  void add_references(const data::Batch& batch, const std::vector<data::Draw>& draws);
  void run(const parallel::Program& program, const data::Batch& batch, const at::Tensor& loss,
           Executor::Options options);
  void run_forward(const data::Batch& batch, const at::Tensor& loss, const Executor::Options& options);
  void allocating(const std::function<void()>& work) const;
  at::Tensor zeros_on_device(int64_t count) const;
  std::vector<double> sum_over_ranks(const at::Tensor& numbers);
  RoutingTotals zero_routing_totals() const;
  void report_routing(const RoutingTotals& totals, StepResult& result);
  void add_owned_squares(const at::Tensor& sum) const;
  void check_overflow(StepResult& result, parallel::Progress& progress) const;
  Update update_for(const StepResult& result, StepHyperparameters hyperparameters);

  EngineConfig config_;
  parallel::Communicator& world_;
  const kernels::Device& device_;
  const kernels::Kernels& kernels_;
  parallel::Layout layout_;
  const parallel::TrainState& state_;
  Buffers buffers_;
  Executor executor_;
  std::map<std::pair<parallel::Purpose, int>, parallel::Program> programs_;  // By their micro-batches.
  const parallel::Program* training_;
  data::DataLoader loader_;
  Updater updater_;
  double reference_seconds_ = 0;  // Since the step began.
  bool guards_next_step_ = false;
  bool is_guarded_ = false;
};

}  // namespace braid::runtime
