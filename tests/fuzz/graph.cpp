#include <cstdlib>

#include "models/imported/imported_model.h"
#include "support/error.h"

namespace braid::models {
namespace {

void require(bool holds) {
  if (!holds) {
    std::abort();
  }
}

// The interpreter follows these indices without checking them again.
void check_size(const SizeExpression& size, const Graph& graph) {
  using Kind = SizeExpression::Kind;
  const bool is_leaf = size.kind == Kind::number || size.kind == Kind::samples ||
                       size.kind == Kind::positions || size.kind == Kind::units;
  require(size.operands.size() == (is_leaf ? 0 : 2));
  require(size.kind != Kind::units || Range{0, std::ssize(graph.splits)}.contains(size.number));
  for (const SizeExpression& operand : size.operands) {
    check_size(operand, graph);
  }
}

void check_argument(const NodeArgument& argument, Range earlier, const Graph& graph) {
  if (const auto* value = argument.get_if<ValueNumber>()) {
    require(earlier.contains(value->index));
  } else if (const auto* size = argument.get_if<SizeExpression>()) {
    check_size(*size, graph);
  } else if (const auto* list = argument.get_if<NodeArgument::List>()) {
    for (const NodeArgument& item : *list) {
      check_argument(item, earlier, graph);
    }
  }
}

void check_indices(const Graph& graph) {
  for (const GraphParameter& parameter : graph.parameters) {
    require(element_count(parameter.shape) > 0);
    require(!parameter.block || Range{0, std::ssize(graph.blocks)}.contains(*parameter.block));
    require(!parameter.split ||
            parameter.shape.at(parameter.axis) % graph.splits.at(*parameter.split).count == 0);
  }
  for (const GraphBlock& block : graph.blocks) {
    Range values{0, std::ssize(block.inputs)};
    for (const GraphNode& node : block.nodes) {
      for (const auto& [name, argument] : node.arguments) {
        check_argument(argument, values, graph);
      }
      ++values.end;
    }
    for (const auto& [name, value] : block.outputs) {
      require(values.contains(value));
    }
  }
}

// Each input is tried as a graph, and as the header of the constants.
void try_to_import(const std::string& content) {
  try {
    check_indices(parse_graph(content, graph_file));
  } catch (const Error& error) {
    require(error.status() == ExitStatus::bad_input);
  }
  const size_t length = content.size();
  const std::string file =
      std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + content + std::string(256, 'x');
  for (const std::string& bytes : {content, file}) {
    try {
      for (const auto& [name, tensor] : checkpoints::parse_safetensors(bytes, constants_file)) {
        require(tensor.bytes.begin >= 0 && tensor.bytes.end <= std::ssize(bytes));
        require(tensor.bytes.size() >= element_count(tensor.shape));
      }
    } catch (const Error& error) {
      require(error.status() == ExitStatus::bad_input);
    }
  }
}

}  // namespace
}  // namespace braid::models

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  braid::models::try_to_import({reinterpret_cast<const char*>(data), size});
  return 0;
}
