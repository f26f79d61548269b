#pragma once

#include <optional>
#include <set>

#include "parallel/block.h"

namespace braid {

/// What one layer's operation costs.
struct Operation {
  std::vector<at::Tensor> inputs;
  Shape output;
  bool saves_inputs = false;
  ParameterRef weight;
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
  Trace(const Kernels& kernels, const Parameters& parameters, Precision precision, Share tensor)
      : kernels_(kernels), parameters_(parameters), precision_(precision), tensor_(tensor) {}

  /// Counts an operation, and gives a tensor that stands for its output.
  at::Tensor note(const Operation& operation);

  /// A stand-in for an activation, and its size.
  at::Tensor activation(const Shape& shape) const;
  int64_t bytes(const Shape& shape) const { return element_count(shape) * element_bytes(precision_); }

  /// Counts a tensor as kept until backward, once however often it is named.
  void save(const at::Tensor& tensor);

  const BlockDescription& description() const { return description_; }
  const std::set<int>& buckets() const { return buckets_; }

 private:
  const Kernels& kernels_;
  const Parameters& parameters_;
  Precision precision_;
  Share tensor_;
  BlockDescription description_;
  std::set<int> buckets_;
  std::vector<at::Tensor> saved_;
};

}  // namespace braid
