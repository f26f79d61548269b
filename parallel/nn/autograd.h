// Braid's interface to LibTorch's autograd. The graph is cut at each block, and driven a block at a time.
#pragma once

#include <functional>

#include "parallel/nn/block.h"

namespace braid {

/// Maps the gradient of an operation's output to those of its inputs. It runs at most once.
using Backward = std::function<std::vector<at::Tensor>(const at::Tensor&)>;

/// Returns a tensor that a backward pass needs, either saved or recomputed.
using TensorSource = std::function<at::Tensor()>;

/// Adds `output` to the graph, as computed from `inputs`. Where no graph is being built, `backward`
/// and all that it holds are dropped at once. `recompute`, if given, computes the output again from what
/// `backward` holds.
at::Tensor with_backward(const std::vector<at::Tensor>& inputs, const at::Tensor& output, Backward backward,
                         TensorSource recompute = {});

/// Maps the gradients of an operation's outputs to those of its inputs. They come with any strides, and that
/// of an output which nothing has used is undefined. It runs at most once, and not if all are undefined.
using GeneralBackward = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// The same for any number of outputs. `recompute` is for the first.
std::vector<at::Tensor> with_general_backward(const std::vector<at::Tensor>& inputs,
                                              std::vector<at::Tensor> outputs, GeneralBackward backward,
                                              TensorSource recompute = {});

/// Holds `x`, contiguous and outside the graph, or only its `recompute` function if it has one.
TensorSource save_for_backward(const at::Tensor& x);

/// The weight gradients that a backward pass leaves for later, as in a zero-bubble pipeline schedule.
class DeferredWeightGradients {
 public:
  using Tasks = std::vector<std::function<void()>>;

  /// Runs `task` at once, unless called from within `collect`.
  void run_or_defer(std::function<void()> task);
  /// Runs `pass`, and returns the tasks that it has deferred.
  Tasks collect(const std::function<void()>& pass);

 private:
  Tasks* work_ = nullptr;
};

/// The same data, detached from the graph.
inline at::Tensor untracked(const at::Tensor& x) { return x.variable_data(); }

/// One block's forward pass on one micro-batch, kept for its backward pass.
class BlockGraph {
 public:
  BlockGraph() = default;

  /// Runs the block on its inputs among `values`, and puts its outputs there.
  static BlockGraph record(const Block& block, Values& values, const Context& context);
  /// The same, without saving anything for backward.
  static void run(const Block& block, Values& values, const Context& context);

  /// Takes the outputs' gradients out of `gradients`, and adds the inputs' to it.
  void backward(Values& gradients) &&;

 private:
  Values inputs_;
  Values outputs_;  // Undefined where one takes no gradient.
};

}  // namespace braid
