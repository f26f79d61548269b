#include "models/imported/block_program.h"

#include <fmt/ranges.h>

#include "models/imported/ops.h"
#include "parallel/nn/cost_tracer.h"
#include "parallel/nn/parameters.h"

namespace braid::models {
namespace {

using at::Tensor;

// A view costs nothing to make, but the next node would have to read all of it.
constexpr int64_t max_value_elements = int64_t{1} << 36;

CompiledNode compile_node(NodeReader& node) {
  static const OpTable ops = [] {
    OpTable all = value_ops();
    all.merge(weighted_ops());
    all.merge(pointwise_ops());
    all["braid.attention"] = compile_attention;
    return all;
  }();
  if (!node.op().starts_with("braid.")) {
    return compile_aten(node);
  }
  const auto found = ops.find(node.op());
  if (found == ops.end()) {
    throw bad_input("Braid has no such op");
  }
  return found->second(node);
}

// Names the node in the errors that are the graph's fault. A lack of memory, a lost peer and a failing GPU
// are not.
template <class Action>
auto at_node(const GraphNode& node, const Action& action) {
  const auto blamed = [&](std::string_view cause) {
    return bad_input("{} in {}: {}", node.op, node.source.empty() ? "the model's forward" : node.source,
                     cause);
  };
  try {
    return action();
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) {
      throw;
    }
    throw blamed(error.what());
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    const std::string_view cause = error.what_without_backtrace();
    if (cause.find("CUDA error") != std::string_view::npos) {
      throw;
    }
    throw blamed(cause);
  } catch (const std::logic_error& error) {
    throw blamed(error.what());
  }
}

}  // namespace

BlockProgram::BlockProgram(GraphSymbols& symbols, int block)
    : graph_(&symbols.model.graph),
      index_(block),
      slot_count_(static_cast<int>(this->block().inputs.size())) {
  BlockSymbols locals(this->block());
  for (const GraphNode& node : locals.block.nodes) {
    const auto value = static_cast<int>(locals.slots.size());
    locals.slots.push_back(at_node(node, [&] { return add_node(symbols, locals, value); }));
  }
  for (const auto& [name, value] : locals.block.outputs) {
    if (locals.slots[value].size() != 1) {
      throw bad_input("its output {:?} is several tensors; choose one with braid.item", name);
    }
    outputs_[name] = static_cast<int>(locals.slots[value].begin);
  }
  plan_frees();
  parameters_ = std::move(locals.parameters);
  linear_weights_ = std::move(locals.linear_weights);
  for (int parameter = 0; parameter < std::ssize(graph_->parameters); ++parameter) {
    if (graph_->parameters[parameter].block == block) {
      parameters_.push_back({parameter});
    }
  }
}

// Returns the slots of its results. A node that only renames a result needs no step.
Range BlockProgram::add_node(GraphSymbols& symbols, BlockSymbols& locals, int value) {
  NodeReader reader(symbols, locals, value);
  if (reader.op() == "braid.item") {
    const Range results = reader.results_in("input");
    const int64_t slot = results.begin + reader.integer("index", {0, results.size()});
    reader.check_all_read();
    return {slot, slot + 1};
  }
  CompiledNode compiled = compile_node(reader);
  reader.check_all_read();
  if (locals.fused.contains(value)) {
    return reader.results_in("input");
  }
  const Range results{slot_count_, slot_count_ + compiled.result_count};
  steps_.push_back({.node = locals.producer(value),
                    .compiled = std::move(compiled),
                    .reads = reader.slots_read(),
                    .first_result = std::exchange(slot_count_, static_cast<int>(results.end))});
  return results;
}

void BlockProgram::plan_frees() {
  std::vector<Step*> last_users(slot_count_);
  for (Step& step : steps_) {
    std::fill_n(last_users.begin() + step.first_result, step.compiled.result_count, &step);
    for (const int slot : step.reads) {
      last_users[slot] = &step;
    }
  }
  for (const auto& [name, slot] : outputs_) {
    last_users[slot] = nullptr;
  }
  for (int slot = 0; slot < slot_count_; ++slot) {
    if (last_users[slot] != nullptr) {
      last_users[slot]->frees.push_back(slot);
    }
  }
}

bool BlockProgram::is_traceable() const {
  return std::ranges::all_of(steps_, [](const Step& step) { return step.compiled.is_traceable; });
}

bool BlockProgram::can_divide_positions() const {
  if (!is_traceable() || steps_.empty() || block().inputs != std::vector<std::string>{hidden_value} ||
      outputs_.size() != 1 || !outputs_.contains(hidden_value)) {
    return false;
  }
  std::vector<bool> has_some_positions(slot_count_, true);
  for (const Step& step : steps_) {
    const Division rule = step.compiled.division;
    if (rule == Division::unsupported) {
      return false;
    }
    const bool takes = rule == Division::either
                           ? has_some_positions[step.reads.front()]
                           : rule == Division::positions || rule == Division::positions_to_features;
    if (std::ranges::any_of(step.reads, [&](int slot) { return has_some_positions[slot] != takes; })) {
      return false;
    }
    const bool changes = rule == Division::positions_to_features || rule == Division::features_to_positions;
    std::fill_n(has_some_positions.begin() + step.first_result, step.compiled.result_count, takes != changes);
  }
  return has_some_positions[outputs_.at(hidden_value)];
}

Values BlockProgram::run(const Values& inputs, const Context& context) const {
  if (context.trace != nullptr) {
    for (const ParameterRef parameter : parameters_) {
      context.trace->use(parameter);
    }
  }
  Frame frame(*graph_, context, slot_count_);
  std::ranges::transform(block().inputs, frame.slots.begin(),
                         [&](const std::string& name) { return inputs.at(name); });
  for (const Step& step : steps_) {
    at_node(*step.node, [&] { run_step(step, frame); });
  }
  if (!frame.head_outputs.empty()) {
    return frame.head_outputs;
  }
  if (context.parameters->spec().dpo_beta && outputs_.contains(loss_value)) {
    throw bad_input("DPO needs logits that come straight from a linear layer, which those of {} do not",
                    graph_->name);
  }
  Values outputs;
  for (const auto& [name, slot] : outputs_) {
    outputs[name] = checked_output(name, frame.slots[slot], frame);
  }
  return outputs;
}

void BlockProgram::run_step(const Step& step, Frame& frame) const {
  int slot = step.first_result;
  for (Tensor& result : step.compiled.run(frame)) {
    if (!result.defined() || result.numel() > max_value_elements) {
      throw bad_input("its result must be a tensor of at most {} elements", max_value_elements);
    }
    frame.slots[slot++] = std::move(result);
  }
  for (const int unused : step.frees) {
    frame.slots[unused].reset();
  }
}

// A pipeline sends a value in the shape that tracing gave, which a graph could make depend on the
// micro-batch. Inference, which asks for logits, may have fewer positions.
Tensor BlockProgram::checked_output(const std::string& name, const Tensor& value, const Frame& frame) const {
  const Context& context = frame.context;
  if (!value.is_floating_point()) {
    throw bad_input("the output {:?} of the block {} must be real numbers", name, block().name);
  }
  if (context.trace == nullptr && context.logits == nullptr && context.divided_positions == 0) {
    const ValueSpec& traced =
        *std::ranges::find(context.parameters->spec().blocks[index_].outputs, name, &ValueSpec::name);
    Shape expected = traced.is_scalar ? Shape() : batched(frame.samples, traced.sample_shape);
    if (graph_->packs && expected.size() > 1) {
      expected[1] = frame.positions;
    }
    if (value.sizes() != expected ||
        (!traced.is_scalar && value.scalar_type() != frame.type(ElementType::model))) {
      throw bad_input("the output {:?} of the block {} is {} of {}, but must be {} of the model's type", name,
                      block().name, value.sizes().vec(), c10::toString(value.scalar_type()), expected);
    }
  }
  // ZeRO may free a weight before the next block runs.
  const bool is_view =
      std::ranges::any_of(frame.weights, [&](const Tensor& weight) { return value.is_alias_of(weight); });
  return is_view ? value.clone() : value;
}

}  // namespace braid::models
