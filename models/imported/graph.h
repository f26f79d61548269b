// An imported model's graph.json, parsed. docs/graph-format.md defines the format.
#pragma once

#include <string_view>
#include <variant>

#include "data/datasets/task.h"
#include "parallel/plan/spec.h"

namespace braid::models {

/// An integer that depends on the micro-batch or on the tensor rank.
struct SizeExpression {
  enum class Kind { number, samples, positions, units, add, mul, floordiv, mod, min, max };

  Kind kind = Kind::number;
  int64_t number = 0;                    ///< For `units`, the index of the split.
  std::vector<SizeExpression> operands;  ///< Two for an operator.
};

/// An earlier value of the block, by its number.
struct ValueNumber {
  int index = 0;
};

enum class ElementType { model, wide, float64, bfloat16, float16, boolean, uint8, int8, int16, int32, int64 };

struct RankDevice {};

struct NodeArgument {
  using List = std::vector<NodeArgument>;

  std::variant<std::monostate, bool, int64_t, double, std::string, List, ValueNumber, SizeExpression,
               ElementType, RankDevice>
      held;

  bool is_null() const { return held.index() == 0; }
  /// Null if it holds another type.
  template <class Type>
  const Type* get_if() const {
    return std::get_if<Type>(&held);
  }
};

struct GraphNode {
  std::string op;
  std::map<std::string, NodeArgument> arguments;
  std::string source;  ///< The submodule, for messages.
};

struct GraphBlock {
  std::string name;
  std::string kind;
  std::vector<std::string> inputs;  ///< They are its first values, and each node gives one more.
  std::vector<GraphNode> nodes;
  std::map<std::string, int> outputs;

  size_t value_count() const { return inputs.size() + nodes.size(); }
};

struct GraphField {
  /// Stands in `shape` for `model.sequence`.
  static constexpr int64_t positions = -1;

  std::string name;
  Shape shape;
  bool is_real = false;
  std::optional<int64_t> blank;  ///< See `FieldSpec::blank`.
};

/// Tensor ranks take the `count` units in multiples of `alignment`.
struct GraphSplit {
  std::string name;
  int64_t count = 1;
  std::string unit;
  int64_t alignment = 1;
};

enum class ParameterRole { trained, frozen, statistic };

struct GraphParameter {
  std::string name;
  Shape shape;
  std::optional<int> block;  ///< Unless several blocks use it.
  std::string shared_bucket;
  /// Its tensor in model.safetensors. Consecutive parameters with the same one are stacked along their first
  /// dimension.
  std::string tensor;
  bool is_transposed = false;  ///< The stack is stored as [inputs, outputs].
  std::optional<int> split;
  int axis = 0;
  ParameterRole role = ParameterRole::trained;
  double momentum = 0.1;

  bool shares_bucket_with(const GraphParameter& other) const {
    return block == other.block && shared_bucket == other.shared_bucket;
  }
};

/// A layer that tensor ranks do not divide.
struct ReplicatedLayer {
  std::string name;
  int64_t elements = 0;
  std::string reason;
};

struct Graph {
  std::string name;
  Task task = Task::custom;
  std::vector<GraphField> fields;
  /// The least and the most that `model.sequence` may be. Both are 0 if no field has positions.
  int64_t min_positions = 0;
  int64_t max_positions = 0;
  bool packs = false;
  bool needs_fp32 = false;  ///< Rounding to bf16 changes its loss markedly.
  int64_t vocab = 0;
  int64_t classes = 0;
  int64_t pad_token = -1;
  std::vector<std::string> labels;
  std::vector<GraphSplit> splits;
  std::vector<GraphParameter> parameters;  ///< The model's parameters have these names, in this order.
  /// Further names of tied tensors, each with the name that model.safetensors has.
  std::map<std::string, std::string> aliases;
  std::vector<GraphBlock> blocks;
  std::vector<ReplicatedLayer> replicated;
};

inline constexpr int64_t max_graph_bytes = 32'000'000;

/// Throws bad input that starts with `subject` unless the text is a graph within the format's limits, whose
/// operators are allowed and whose indices are in range. Shapes are checked when the model is built.
Graph parse_graph(std::string_view text, const std::string& subject);

}  // namespace braid::models
