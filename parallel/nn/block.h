// A model's blocks, and the context in which one runs on a micro-batch.
#pragma once

#include <ATen/core/Tensor.h>

#include "parallel/plan/spec.h"
#include "support/random.h"

namespace braid {

/// Tensors by name. The first dimension of each counts samples, or is 1 if they are packed.
using Values = std::map<std::string, at::Tensor>;

namespace kernels {
class Kernels;
}  // namespace kernels

namespace parallel {
class Communicator;
}  // namespace parallel

class Parameters;
class DeferredWeightGradients;
class CostTracer;
class KeyValueCache;
struct PackedRow;
struct Packing;
struct RoutingTotals;

/// All that a block may know while it runs on one micro-batch. It is cheap to copy, and a copy stays valid
/// until that micro-batch's backward pass has ended. A block needs only `training` and the two functions; the
/// rest is for the layer kit.
struct Context {
  const kernels::Kernels* kernels = nullptr;
  const Parameters* parameters = nullptr;
  const Values* fields = nullptr;
  const Packing* packing = nullptr;  ///< Set if the micro-batch's samples are packed.
  Stream stream = Stream::input;     ///< What the positions of a layer's input are.

  Share tensor;
  /// Without one, collectives are skipped, as when timing a block.
  parallel::Communicator* tensor_group = nullptr;
  /// Under context parallelism, the micro-batch is packed, and the block has only this part of its row.
  Share context_part;
  parallel::Communicator* context_group = nullptr;
  /// Under expert parallelism, the part of each layer's experts that this rank has.
  Share expert_part;
  parallel::Communicator* expert_group = nullptr;
  int spare_replicas = 0;  ///< As in `BlockShape`. Only a trace needs it.

  bool training = false;
  RandomKey step_key;
  int64_t first_sample = 0;  ///< Where the micro-batch starts in the global batch.

  /// If set, a mixture of experts adds its loads and its load-balancing loss here.
  RoutingTotals* routing_totals = nullptr;
  double balance_gradient = 0;  ///< That of one sample's load-balancing loss in one layer, before its weight.
  bool is_padding = false;      ///< As in `MicroBatch`.
  /// The data and the weights are dummies, as when a block is measured. Tokens then go to all experts evenly,
  /// and a rank that shares its experts takes as many as its peers could ever send.
  bool has_blank_data = false;

  /// If set, layers record their costs here and return tensors without data, instead of computing.
  CostTracer* trace = nullptr;
  /// If set, the loss leaves its logits here.
  at::Tensor* logits = nullptr;
  /// If set, the micro-batch continues the positions whose keys and values are kept here, as in sampling.
  KeyValueCache* cache = nullptr;
  /// Without them, a model with LoRA computes what its base model does.
  bool uses_adapters = true;

  /// Under sequence parallelism, the full sequence's length; the block then has only this tensor rank's
  /// positions. Otherwise zero.
  int64_t divided_positions = 0;
  bool selective_recompute = false;
  /// If set, a linear layer's backward defers its weight gradient to this.
  DeferredWeightGradients* deferred = nullptr;
  /// If set, layers cache here what depends on no input and no weight, such as rotary tables.
  Values* constants = nullptr;

  /// The micro-batch's data, such as "tokens". Any block on any stage can read it.
  const at::Tensor& field(const std::string& name) const;
  /// A parameter for a `PlainBlock` to use in LibTorch's operations. Autograd adds to its gradient.
  at::Tensor weight(ParameterRef parameter) const;

  /// The stream's row, or null if the samples are not packed.
  const PackedRow* packed_row() const;
  /// A copy for layers that work on all the positions of another stream.
  Context in_stream(Stream other) const;
};

/// A step of a model, and the unit of pipeline cuts, activation checkpointing (recompute), ZeRO gathers and
/// profiling. It holds no tensors and never mentions a rank. It treats each sample independently, and is
/// deterministic.
class Block {
 public:
  virtual ~Block() = default;

  /// The names of the values that it reads.
  virtual std::vector<std::string> inputs() const = 0;
  /// Returns new values, which replace any of the same names. The last block gives `loss_value`.
  virtual Values forward(const Values& inputs, const Context& context) const = 0;
  /// Whether it supports sequence parallelism, through `Context::divided_positions`. Only the kit's own
  /// blocks do.
  virtual bool divides_positions() const { return false; }
};

/// A block that uses any of LibTorch's operations, beside the layer kit's. Every rank of a tensor group runs
/// them in full. They do not report their costs, so the block is run on zeros to measure it.
class PlainBlock : public Block {};

}  // namespace braid
