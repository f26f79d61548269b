#pragma once

#include <optional>
#include <set>

#include "parallel/block.h"
#include "parallel/meter.h"

namespace braid {

/// What one layer's operation costs.
struct Operation {
  std::vector<at::Tensor> inputs;
  Shape output;
  bool saves_inputs = false;
  bool saves_output = false;
  ParameterRef weight;
  ParameterRef bias;
  double flops = 0;
  double scores = 0;                             ///< If it is attention.
  int64_t saved_bytes = 0;                       ///< Beyond the inputs.
  int64_t scratch_bytes = 0;                     ///< Beyond the inputs, the output and their gradients.
  std::optional<Collective> forward_collective;  ///< These apply only if there is a tensor group.
  std::optional<Collective> backward_collective;
};

/// Derives a block's description by running its `forward` on tensors that have shapes but no data. A model
/// is therefore written once, and what the planner believes cannot drift from what runs.
class Trace {
 public:
  /// For a plain block the tensors are zeros, and a meter counts what LibTorch does with them.
  Trace(const Kernels& kernels, const Parameters& parameters, Precision precision, Share tensor,
        bool is_plain);

  /// Counts an operation, and gives a tensor that stands for its output.
  at::Tensor note(const Operation& operation);

  /// Stand-ins for one of the block's inputs, and for a parameter.
  at::Tensor input(const Shape& shape);
  at::Tensor weight(ParameterRef parameter);
  /// The size of an activation.
  int64_t bytes(const Shape& shape) const { return element_count(shape) * element_bytes(precision_); }

  BlockDescription finish(const Values& outputs);
  const std::set<int>& buckets() const { return buckets_; }

 private:
  at::Tensor activation(const Shape& shape) const;
  void save(const at::Tensor& tensor);

  const Kernels& kernels_;
  const Parameters& parameters_;
  Precision precision_;
  Share tensor_;
  BlockDescription description_;
  std::set<int> buckets_;
  std::vector<at::Tensor> saved_;  // Kept until backward. Each is here once.
  std::optional<Meter> meter_;
};

}  // namespace braid
