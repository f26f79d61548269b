// Derives what a block costs in arithmetic, memory and communication, for the planner.
#pragma once

#include <optional>
#include <set>

#include "parallel/nn/block.h"
#include "parallel/nn/operator_profiler.h"

namespace braid {

/// What one layer's operation costs.
struct Operation {
  std::vector<at::Tensor> inputs;
  Shape output;
  bool saves_inputs = false;
  bool saves_output = false;
  bool has_gradient_in_output = false;  ///< Its output is overwritten by its gradient, as logits are.
  ParameterRef weight;
  ParameterRef bias;
  double flops = 0;
  double scores = 0;                             ///< If it is attention.
  int64_t saved_bytes = 0;                       ///< Beyond the inputs.
  int64_t scratch_bytes = 0;                     ///< Beyond the inputs, the output and their gradients.
  std::optional<Collective> forward_collective;  ///< These apply only if there is a tensor group.
  std::optional<Collective> backward_collective;
  std::optional<Collective> backward_gather;  ///< It comes first, and overlaps no computation.
  int64_t collective_scratch_bytes = 0;  ///< More scratch, whose traffic is part of its collectives' time.
  bool is_recomputable = false;          ///< From the inputs that it saves.
  bool is_linear = false;                ///< It saves an input's `recompute` function, if there is one.
  int64_t deferred_bytes = 0;            ///< What the weight gradients that may be deferred need.
  double weight_flops = 0;               ///< Their arithmetic.
  double frozen_flops = 0;               ///< The part of `flops` whose weights take no gradient.
  double expert_flops = 0;
  int kernel_calls = 1;
  int64_t streamed_bytes = 0;                    ///< Beyond one pass over all that is counted above.
  std::optional<Collective> adapter_collective;  ///< The last of backward.
};

/// Derives a block's description by running its `forward` on tensors that have shapes but no data. A model
/// is therefore written once, and what the planner believes cannot drift from what runs.
class CostTracer {
 public:
  /// For a plain block the tensors are zeros, and an `OperatorProfiler` counts what LibTorch does with them.
  CostTracer(const kernels::Kernels& kernels, const Parameters& parameters, Precision precision, Share tensor,
             bool is_plain);

  /// Counts an operation, and returns a placeholder for its output.
  at::Tensor record(const Operation& operation);

  /// Counts collectives that belong to no operation. Backward runs them in the reverse of the order of calls.
  void record_collectives(const std::optional<Collective>& forward,
                          const std::optional<Collective>& backward);

  /// Counts operations whose forward is deferred until just before their backward, so that what they save is
  /// only scratch, as are `extra_bytes`.
  void within_backward(const std::function<void()>& operations, int64_t extra_bytes);

  /// Takes a tensor as a layer's input, as `record` does with those of its operation. It throws bad input
  /// unless the kernels could take it.
  void consume(const at::Tensor& input);
  /// Records that the block needs a parameter's bucket, as `record` does for those of its operation.
  void use(ParameterRef parameter);

  /// Placeholders for one of the block's inputs, and for a parameter.
  at::Tensor input(const Shape& shape);
  at::Tensor weight(ParameterRef parameter);
  /// Records the range of `ids` that a layer accepts, and a layer that a model may use only once.
  void limit_ids(const at::Tensor& ids, Range allowed) { limits_.emplace_back(ids, allowed); }
  void use_once(const std::string& name) { used_once_.push_back(name); }
  /// Records the weights of a linear layer that supports LoRA.
  void allow_adapters(ParameterRef weights) { adaptable_.push_back(weights); }
  /// Records a value that the block must return as its loss, unchanged.
  void require_as_loss(const at::Tensor& loss) { required_loss_ = loss; }
  /// Leaves out memory that is counted elsewhere.
  void exclude(const at::Tensor& tensor);
  /// The size of an activation.
  int64_t bytes(const Shape& shape) const { return element_count(shape) * element_bytes(precision_); }

  BlockDescription finish(const Values& outputs);
  const std::set<int>& buckets() const { return buckets_; }
  const std::vector<std::pair<at::Tensor, Range>>& limits() const { return limits_; }
  const std::vector<std::string>& used_once() const { return used_once_; }
  const std::vector<ParameterRef>& adaptable() const { return adaptable_; }

 private:
  at::Tensor activation(const Shape& shape);
  void save(const at::Tensor& tensor);
  void save_or_recompute(const at::Tensor& tensor);

  const kernels::Kernels& kernels_;
  const Parameters& parameters_;
  Precision precision_;
  Share tensor_;
  BlockDescription description_;
  std::set<int> buckets_;
  std::vector<at::Tensor> saved_;                             // Saved until backward. Each is here once.
  std::vector<std::pair<at::Tensor, int64_t>> recomputable_;  // With the bytes moved to recompute each.
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> graphs_;  // They hold what LibTorch's operations before a layer have saved.
  std::vector<std::pair<at::Tensor, Range>> limits_;
  std::vector<std::string> used_once_;
  std::vector<ParameterRef> adaptable_;
  at::Tensor required_loss_;
  std::optional<OperatorProfiler> operator_profiler_;
};

}  // namespace braid
