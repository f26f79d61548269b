// Gives a node's arguments their meaning while its block is compiled, and records what the node uses.
#pragma once

#include <set>

#include "models/imported/frame.h"
#include "models/imported/imported_model.h"
#include "support/error.h"

namespace braid::models {

/// What the blocks of one model share while they are compiled.
struct GraphSymbols {
  GraphSymbols(const ImportedModel& imported, const ModelSpec& declared);

  const ImportedModel& model;
  const ModelSpec& spec;  ///< It has the graph's parameters, in their order.
  std::map<std::string, int> parameters;
  Values constants;                 ///< Those that have been used so far, on the host.
  std::set<std::string> used_once;  ///< Dropout sites, and BatchNorm's statistics.
};

/// What the nodes of one block share while they are compiled.
struct BlockSymbols {
  explicit BlockSymbols(const GraphBlock& compiled);

  /// The node that gives a value, or null for an input.
  const GraphNode* producer(int value) const;

  const GraphBlock& block;
  /// By value: its slots in the frame, once its node is compiled.
  std::vector<Range> slots;
  /// By value: the value of each node that reads it, and -1 for each output that it is.
  std::vector<std::vector<int>> users;
  std::set<int> fused;  ///< The values whose nodes have become part of the node that gives their input.
  std::vector<ParameterRef> parameters;
  std::vector<ParameterRef> linear_weights;
};

/// Each accessor throws bad input if the argument is of another kind. One that takes a fallback, or returns
/// an optional or a list, also accepts an argument that is null or left out.
class NodeReader {
 public:
  /// For the node that gives the block's value number `value`.
  NodeReader(GraphSymbols& graph, BlockSymbols& block, int value);

  const std::string& op() const { return node_.op; }
  const Graph& graph() const { return graph_.model.graph; }
  GraphSymbols& graph_symbols() const { return graph_; }
  /// No other node of the model has it.
  std::string id() const { return fmt::format("{} #{}", block_.block.name, value_); }
  /// Whether it is the last node of the model, and gives the loss and nothing else.
  bool ends_model() const;

  /// Null if it is left out.
  const NodeArgument* find(const std::string& name);
  /// The error "its argument NAME must be EXPECTED".
  Error must_be(const std::string& name, std::string_view expected) const;

  bool flag(const std::string& name, bool fallback);
  int64_t integer(const std::string& name, Range allowed, std::optional<int64_t> fallback = {});
  /// They are finite.
  std::optional<double> optional_number(const std::string& name);
  double number(const std::string& name, std::optional<double> fallback = {});
  std::vector<double> numbers(const std::string& name);
  std::string text(const std::string& name, const std::optional<std::string>& fallback = {});
  std::optional<int> split(const std::string& name);
  /// Null if the graph has no field of that name.
  const GraphField* field_named(const std::string& name) const;

  /// The slot of a value that is one tensor, which the node then counts as reading.
  int slot_of(ValueNumber value);
  int input(const std::string& name);
  std::optional<int> optional_input(const std::string& name);
  /// The slots of a value that may be several tensors.
  Range results_in(const std::string& name);
  /// The op that gives an input, which is empty for an input of the block, and whether nothing else reads it.
  std::string producer_of(const std::string& name);
  bool is_only_user_of(const std::string& name);
  /// The node that reads this one's result, if nothing else does.
  const GraphNode* only_user() const;
  /// Makes that node give this one's result as its own.
  void fuse_with_user();

  /// These refuse a statistic, unless `role` says that one is expected.
  enum class Role { weight, statistic, any };
  ParameterRef parameter(const std::string& name, Role role = Role::weight);
  ParameterRef optional_parameter(const std::string& name);
  /// Consecutive parameters of one bucket.
  ParameterRef parameter_stack(const std::string& name);
  const GraphParameter& declaration(ParameterRef parameter) const {
    return graph().parameters[parameter.first];
  }
  void add_linear_layer(ParameterRef weights) { block_.linear_weights.push_back(weights); }

  /// Throws bad input if the model has used this key before.
  void use_once(const std::string& key);
  /// Throws bad input if the node has an argument that nothing has asked for.
  void check_all_read() const;
  const std::vector<int>& slots_read() const { return slots_read_; }

 private:
  template <class Type>
  const Type* optional(const std::string& name, std::string_view expected);
  template <class Type>
  const Type& required(const std::string& name, std::string_view expected);
  ParameterRef parameter_named(const std::string& name, Role role);

  GraphSymbols& graph_;
  BlockSymbols& block_;
  int value_;
  const GraphNode& node_;
  std::set<std::string> names_read_;
  std::vector<int> slots_read_;
};

}  // namespace braid::models
