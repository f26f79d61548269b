// A plan compiled into lists of actions. The executor runs them, the simulator times them and the verifier
// checks them, so none of the three holds any schedule logic.
#pragma once

#include <string>
#include <vector>

#include "parallel/plan/layout.h"

namespace braid::parallel {

enum class Op {
  // These run a block on a micro-batch.
  forward,          ///< Keeps what backward needs.
  forward_no_save,  ///< Keeps nothing, or only the block's inputs.
  recompute,        ///< Activation checkpointing: computes from those inputs what `forward` keeps.
  backward,

  weight_gradient,  ///< Computes what backward has deferred. It needs no weights, and no other rank.

  // These manage a bucket's flat buffers.
  allocate_gradient,    ///< Provides a zeroed gradient buffer.
  accumulate_gradient,  ///< Adds this rank's range of it to the step's sum, and frees it.
  release,              ///< Frees the working weights.

  // These start a transfer, and return at once.
  gather,                  ///< Fills the working weights from all replicas' ranges.
  reduce,                  ///< Sums the gradient buffer over the replicas of a shard group.
  reduce_across_replicas,  ///< Sums this rank's range of the step's gradient over the shard groups, if there
                           ///< are several.
  reduce_tied_gradients,   ///< Sums a tied weight's gradient over the stages that use it.
  exchange,                ///< Sends to and receives from other stages, as one transfer.

  await,  ///< Waits for a transfer to end.
};

inline bool runs_block(Op op) {
  return op == Op::forward || op == Op::forward_no_save || op == Op::recompute || op == Op::backward;
}
inline bool adds_gradient(Op op) { return op == Op::backward || op == Op::weight_gradient; }
inline bool starts_transfer(Op op) {
  return op == Op::gather || op == Op::reduce || op == Op::reduce_across_replicas ||
         op == Op::reduce_tied_gradients || op == Op::exchange;
}

/// The values that are live at a pipeline cut, or their gradients, passing between two stages. All the ranks
/// of a tensor group have the same, so each sends only its part, and the receivers gather them before their
/// next block. stage_transfers.h has the parts.
struct PipelineTransfer {
  bool outgoing = false;
  int peer_stage = 0;
  int cut = 0;  ///< The first block after the cut.
  int micro_batch = 0;
  bool gradient = false;
};

struct Action {
  Op op = Op::await;
  int block = -1;
  int micro_batch = -1;
  int bucket = -1;
  int transfer = -1;  ///< Names the transfer that the action starts or awaits.
  std::vector<PipelineTransfer> p2p_transfers;
  /// A backward pass leaves its linear weights' gradients to a later action.
  bool defers_weight_gradients = false;
  bool keeps_inputs = false;  ///< A `forward_no_save` keeps them for a `recompute`.
};

/// One step, as the ranks of one stage run it. They differ only in their shards and their samples.
struct StageProgram {
  std::vector<Action> actions;
  int transfers = 0;
};

enum class Purpose { train, evaluate };

struct Program {
  Purpose purpose = Purpose::train;
  int micro_batches = 0;
  std::vector<StageProgram> stages;
};

/// Blocks before `ModelSpec::first_trained_block` only run forward, and are sent no gradients.
Program compile(const Layout& layout, int micro_batches, Purpose purpose);

/// The collective that a gather or one of the three reductions runs on a stage.
Collective bucket_collective(const Layout& layout, int stage, const Action& action);

/// The axis along which a gather or a reduction over replicas runs.
Axis bucket_axis(const Layout& layout, const Action& action);

/// "forward layer.3 micro-batch 2"
std::string to_string(const Action& action, const ModelSpec& spec);

}  // namespace braid::parallel
