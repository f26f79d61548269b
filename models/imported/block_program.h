// An imported block's nodes, compiled to steps over numbered slots, and the interpreter that runs them.
#pragma once

#include "models/imported/node_reader.h"

namespace braid::models {

/// It refers to the graph, which must outlive it. Any number of threads may run it at once.
class BlockProgram {
 public:
  /// Throws bad input that names the node whose arguments are wrong.
  BlockProgram(GraphSymbols& symbols, int block);

  /// As `Block::forward`. It frees each value after its last use, and an error names the node.
  Values run(const Values& inputs, const Context& context) const;

  const GraphBlock& block() const { return graph_->blocks[index_]; }
  /// Whether all its nodes can be traced without data.
  bool is_traceable() const;
  /// Whether it takes and gives only `hidden_value`, through nodes that all support sequence parallelism.
  bool can_divide_positions() const;
  /// Those that it reads, and those of its own bucket.
  const std::vector<ParameterRef>& parameters() const { return parameters_; }
  const std::vector<ParameterRef>& linear_weights() const { return linear_weights_; }

 private:
  struct Step {
    const GraphNode* node = nullptr;
    CompiledNode compiled;
    std::vector<int> reads;
    int first_result = 0;
    std::vector<int> frees;
  };

  Range add_node(GraphSymbols& symbols, BlockSymbols& locals, int value);
  void plan_frees();
  void run_step(const Step& step, Frame& frame) const;
  at::Tensor checked_output(const std::string& name, const at::Tensor& value, const Frame& frame) const;

  const Graph* graph_;
  int index_;
  int slot_count_;
  std::vector<Step> steps_;
  std::map<std::string, int> outputs_;  // Their slots.
  std::vector<ParameterRef> parameters_;
  std::vector<ParameterRef> linear_weights_;
};

}  // namespace braid::models
