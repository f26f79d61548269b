// The ops that give data and weights, and those of the tensor group.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "models/imported/ops.h"
#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/tensor_group.h"

namespace braid::models {
namespace {

using at::Tensor;

CompiledNode compile_field(NodeReader& node) {
  const std::string name = node.text("name");
  if (node.field_named(name) == nullptr) {
    throw node.must_be("name", "that of a field");
  }
  return {.run = [name](Frame& frame) { return NodeResults{frame.context.field(name)}; },
          .is_traceable = true};
}

Tensor load_constant(const ImportedModel& model, const std::string& name, Precision precision) {
  static const std::map<std::string, at::ScalarType> types = {
      {"BOOL", at::kByte}, {"U8", at::kByte},   {"I8", at::kChar},       {"I16", at::kShort},
      {"I32", at::kInt},   {"I64", at::kLong},  {"BF16", at::kBFloat16}, {"F16", at::kHalf},
      {"F32", at::kFloat}, {"F64", at::kDouble}};
  const auto found = model.constants.find(name);
  if (found == model.constants.end()) {
    throw bad_input("{} has no tensor {:?}", constants_file, name);
  }
  const checkpoints::RawTensor& stored = found->second;
  Tensor tensor = at::empty(stored.shape, types.at(stored.type));
  model.constants_bytes.copy(static_cast<char*>(tensor.data_ptr()), stored.bytes.size(), stored.bytes.begin);
  if (stored.type == "BOOL") {
    return tensor.ne(0);
  }
  return tensor.is_floating_point() ? tensor.to(kernels::scalar_type(master_of(precision))) : tensor;
}

// The ranks of a process share the host's copy, and each keeps its own on a GPU.
CompiledNode compile_constant(NodeReader& node) {
  const std::string name = node.text("name");
  GraphSymbols& symbols = node.graph_symbols();
  const auto load = [&] { return load_constant(symbols.model, name, symbols.spec.precision); };
  return {.run = [key = "constant " + name, host = constant(name, load, &symbols.constants)](Frame& frame) {
    return NodeResults{constant(key, [&] { return to_device(host, frame.device); }, frame.context.constants)};
  }};
}

CompiledNode compile_weight(NodeReader& node) {
  const ParameterRef parameter = node.parameter("parameter", NodeReader::Role::any);
  const bool is_statistic = node.declaration(parameter).role == ParameterRole::statistic;
  return {.run = [=](Frame& frame) {
    const Tensor weight = frame.context.weight(parameter);
    frame.weights.push_back(untracked(weight));
    return NodeResults{is_statistic ? untracked(weight) : weight};
  }};
}

CompiledNode compile_positions(NodeReader& /*node*/) {
  return {.run = [](Frame& frame) {
    const PackedRow* row = frame.context.packed_row();
    return NodeResults{row != nullptr
                           ? row->positions
                           : at::arange(frame.positions, at::device(frame.device).dtype(at::kLong))};
  }};
}

CompiledNode compile_all_reduce_gradient(NodeReader& node) {
  return {.run = [input = node.input("input")](Frame& frame) {
    const Tensor& x = frame.slots[input];
    if (!x.is_floating_point()) {
      throw bad_input("it takes real numbers, but was given {}", c10::toString(x.scalar_type()));
    }
    return NodeResults{all_reduce_gradient(x, frame.context)};
  }};
}

CompiledNode compile_shard(NodeReader& node) {
  const int input = node.input("input");
  const std::optional<int> split = node.split("split");
  if (!split) {
    throw node.must_be("split", "the index of a split");
  }
  return {.run = [input, split = *split, axis = node.integer("dim", {-64, 64})](Frame& frame) {
    const Tensor& x = frame.slots[input];
    const int64_t count = frame.graph.splits[split].count;
    if (x.size(axis) % count != 0) {
      throw bad_input("its dimension has {} entries, which is no multiple of {} units", x.size(axis), count);
    }
    const int64_t unit = x.size(axis) / count;
    const Range own = frame.units(split);
    return NodeResults{x.narrow(axis, own.begin * unit, own.size() * unit)};
  }};
}

}  // namespace

OpTable value_ops() {
  return {{"braid.field", compile_field},
          {"braid.constant", compile_constant},
          {"braid.weight", compile_weight},
          {"braid.positions", compile_positions},
          {"braid.all_reduce_gradient", compile_all_reduce_gradient},
          {"braid.shard", compile_shard}};
}

}  // namespace braid::models
