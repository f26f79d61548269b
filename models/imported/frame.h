// The state of one run of an imported block, which its nodes read.
#pragma once

#include <c10/util/SmallVector.h>

#include <functional>

#include "models/imported/graph.h"
#include "parallel/nn/block.h"

namespace braid::models {

struct Frame {
  /// It has `slot_count` empty slots.
  Frame(const Graph& model, const Context& running, int slot_count);

  /// Throws bad input on an overflow or a division by zero.
  int64_t evaluate(const SizeExpression& size) const;
  /// This rank's units of a split.
  Range units(int split) const;
  at::ScalarType type(ElementType element) const;

  const Graph& graph;
  const Context& context;
  /// As the micro-batch's fields have them, so a packed row is one sample.
  int64_t samples = 0;
  int64_t positions = 0;
  at::Device device = at::kCPU;

  std::vector<at::Tensor> slots;    ///< One for each input of the block, and for each result of a node.
  std::vector<at::Tensor> weights;  ///< Those that `braid.weight` has given. No output may be a view of one.
  Values head_outputs;              ///< If a node has set them, they replace the block's outputs.
};

using NodeResults = c10::SmallVector<at::Tensor, 2>;

/// What a node needs of its inputs under sequence parallelism. A value is then divided among the tensor ranks
/// either by position or by feature.
enum class Division {
  unsupported,
  either,
  positions,
  features,
  positions_to_features,
  features_to_positions
};

/// A node, ready to run. It throws bad input if its inputs have the wrong shapes or types.
struct CompiledNode {
  std::function<NodeResults(Frame&)> run;
  int result_count = 1;
  bool is_traceable =
      false;  ///< It needs no data under a `CostTracer`, so its block need not be a plain one.
  Division division = Division::unsupported;
};

}  // namespace braid::models
