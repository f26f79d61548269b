#pragma once

#include "data/data_loader.h"
#include "kernels/device.h"
#include "parallel/nn/autograd.h"
#include "parallel/nn/model.h"
#include "parallel/plan/program.h"
#include "runtime/engine/buffers.h"
#include "runtime/engine/plan_groups.h"
#include "runtime/engine/step_guard.h"
#include "runtime/engine/step_timer.h"

namespace braid::runtime {

/// Runs this rank's list of actions. It knows what each action does, and nothing of their order.
class Executor {
 public:
  /// The model, the layout and the buffers must outlive it.
  Executor(const Model& model, const parallel::Layout& layout, Buffers& buffers, PlanGroups&& groups);

  struct Options {
    RandomKey key;  ///< For dropout.
    double loss_scale = 1;
    StepTimer* timer = nullptr;  ///< If set, each action starts an interval.
    bool uses_adapters = true;
    /// If set, one rank calls it for each micro-batch, with what the last block has left beside the loss.
    std::function<void(const MicroBatch&, const Values&)> on_results;
    RoutingTotals* routing_totals = nullptr;  ///< If set, one rank adds each micro-batch's routing to it.
    bool has_blank_data = false;              ///< As in `Context`.
    /// If set on all ranks, running out of memory abandons the run, and the guard then says so.
    StepGuard* guard = nullptr;
  };

  /// Collective. Adds this rank's part of the batch's summed loss to `loss`, an fp64 scalar on the device. A
  /// training program also leaves the gradient of the scaled mean loss in the buffers. It never waits for a
  /// GPU.
  void run(const parallel::Program& program, const data::Batch& batch, const at::Tensor& loss,
           const Options& options);

  const PlanGroups& groups() const { return groups_; }

 private:
  // A micro-batch on its way through this stage.
  struct InFlight {
    const MicroBatch* data = nullptr;
    std::optional<MicroBatch> on_device;
    Values values;
    Values gradients;
    std::vector<at::Tensor> incomplete;  // Of these, only this rank's part has come from another stage.
    std::map<int, Values> kept_inputs;   // By block.
    std::map<int, BlockGraph> graphs;
    std::map<int, DeferredWeightGradients::Tasks> deferred;
    at::Tensor loss;

    void release_data_if_unused();
  };

  struct Underway {
    const parallel::Action* start = nullptr;
    parallel::Work pending;
  };

  parallel::Communicator* group_for(const parallel::Action& action) const;
  parallel::Communicator& guarded(parallel::Communicator& group) const;
  void perform(const parallel::Action& action);
  parallel::Work start_transfer(const parallel::Action& action, parallel::Communicator& group);
  void run_block(const parallel::Action& action, InFlight& micro);
  void run_pass(const parallel::Action& action, InFlight& micro, const Context& context);
  static void run_deferred(int block, InFlight& micro);
  void take_loss(InFlight& micro);
  parallel::Work exchange(const parallel::Action& action, parallel::Communicator& group);
  at::Tensor part_that_crosses(const parallel::PipelineTransfer& p2p, const ValueSpec& value,
                               InFlight& micro);
  parallel::Communicator* block_group(parallel::Axis axis) const;
  Context context_for(const parallel::Action& action, InFlight& micro);

  const Model& model_;
  const parallel::Layout& layout_;
  const parallel::Plan& plan_;
  Buffers& buffers_;
  PlanGroups groups_;
  parallel::MeshCoordinate place_;
  Share tensor_;
  std::vector<Range> chunks_;
  int first_trained_block_;
  Values constants_;

  // These last for one run.
  const data::Batch* batch_ = nullptr;
  bool training_ = false;
  Options options_;
  at::Tensor loss_;
  std::vector<InFlight> micro_batches_;
  std::vector<Underway> transfers_;
  DeferredWeightGradients deferred_;
};

}  // namespace braid::runtime
