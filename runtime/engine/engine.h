#pragma once

#include "checkpoints/state_lock.h"
#include "runtime/engine/executor.h"
#include "runtime/engine/updater.h"
#include "support/error.h"

namespace braid {

/// What a step came to. Every rank has the same values.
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
  int64_t peak_bytes = 0;         ///< The largest rank's memory on its device, at its largest so far.
  int64_t allocator_retries = 0;  ///< In this step, on the rank that had the most.
  std::optional<Breakdown> breakdown;
};

struct Evaluation {
  double loss = 0;
  std::optional<double> accuracy;  ///< Of a classifier's first guesses.
};

/// A loss or a gradient is not finite.
class Diverged : public AgreedError {
 public:
  explicit Diverged(const std::string& message) : AgreedError(ExitStatus::failed, message) {}
};

/// Trains a state under one plan. All of it but the state is rebuilt from the model and the plan, so a
/// start, a resume and a switch all run this one constructor. Every call is collective.
class Engine {
 public:
  /// `state` and `groups` must be those of `layout`. The model, the job and the world must outlive the
  /// engine.
  Engine(const Model& model, const Job& job, Layout layout, TrainState state, PlanGroups groups,
         Communicator& world);

  /// Trains on the next batch, and waits for the device once. If it throws `Diverged`, or a `RankError`
  /// for bad data, the state is unchanged. It changes only with a pass of the gate. The data must outlive the
  /// engine.
  StepResult step(const Mix& data, StepHyperparameters hyperparameters, StepTimer* timer = nullptr,
                  StateLock* state_lock = nullptr);

  /// The means over all targets, with each sample counted once.
  Evaluation evaluate(const std::vector<std::unique_ptr<Dataset>>& data);

  const Layout& layout() const { return layout_; }
  const Program& program() const { return training_; }
  const TrainState& state() const { return state_; }
  /// Of the last step, before clipping, and times its loss scale.
  const Shards& gradients() const { return buffers_.gradients(); }

  /// How long this rank's last update took, for each weight that it holds. Nothing if there has been none.
  std::optional<double> update_seconds_per_element() const;

  /// Ends an engine, returns all its memory but the state to the system, and gives that state.
  static TrainState retire(std::unique_ptr<Engine> engine);

 private:
  Batch take_batch(const std::vector<Draw>& draws);
  at::Tensor zeros_on_device(int64_t count) const;
  std::vector<double> sum_over_ranks(const at::Tensor& numbers);
  void add_owned_squares(const at::Tensor& sum) const;
  void judge(StepResult& result);
  Update update_for(const StepResult& result, StepHyperparameters hyperparameters);

  const Job& job_;
  Communicator& world_;
  const Device& device_;
  const Kernels& kernels_;
  Layout layout_;
  TrainState state_;
  Buffers buffers_;
  Executor executor_;
  Program training_;
  Program evaluation_;
  DataLoader loader_;
  Updater updater_;
};

}  // namespace braid
