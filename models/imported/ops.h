// Compiles the nodes of a graph. docs/graph-format.md defines each op.
#pragma once

#include "models/imported/node_reader.h"

namespace braid::models {

/// An operator of LibTorch, which is looked up once and then called through the dispatcher. It refuses any
/// use that could change an argument, or draw random numbers.
CompiledNode compile_aten(NodeReader& node);

/// Some of Braid's ops, by name.
using OpTable = std::map<std::string, CompiledNode (*)(NodeReader&)>;
/// Those that give data and weights, and those of the tensor group.
OpTable value_ops();
/// The layers that multiply by a weight, or look one up, and the losses.
OpTable weighted_ops();
/// Norms, activations, dropout, sums and pooling.
OpTable pointwise_ops();

CompiledNode compile_attention(NodeReader& node);

}  // namespace braid::models
