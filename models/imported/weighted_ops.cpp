// The layers that multiply by a weight, or look one up, and the losses.
#include <ATen/ops/aminmax.h>

#include "models/imported/operands.h"
#include "models/imported/ops.h"
#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/image.h"
#include "parallel/nn/layers/loss.h"
#include "parallel/nn/layers/projection.h"
#include "parallel/nn/layers/vocabulary.h"

namespace braid::models {
namespace {

using at::Tensor;

constexpr int64_t max_linear_outputs = 1 << 26;

ProjectionSplit projection_split(const GraphParameter& weight) {
  if (!weight.split) {
    return ProjectionSplit::none;
  }
  return weight.axis == 0 ? ProjectionSplit::column : ProjectionSplit::row;
}

// Throws unless the weights can be stacked, and the biases go with them.
Projection checked_projection(ParameterRef weights, ParameterRef biases, const NodeReader& node) {
  if (!weights || (biases && biases.count != weights.count)) {
    throw bad_input("it needs some weights, and either no biases or one for each");
  }
  const GraphParameter& first = node.declaration(weights);
  const ProjectionSplit split = projection_split(first);
  int64_t outputs = 0;
  for (int part = 0; part < weights.count; ++part) {
    const GraphParameter& weight = node.declaration({weights.first + part});
    if (weight.shape.size() != 2 || weight.shape[1] != first.shape[1] || projection_split(weight) != split ||
        (split == ProjectionSplit::row && weight.split != first.split)) {
      throw bad_input("{} must be a matrix with the same inputs as any weight beside it, and split alike",
                      weight.name);
    }
    outputs += weight.shape[0];
    const GraphParameter* bias = biases ? &node.declaration({biases.first + part}) : nullptr;
    if (bias != nullptr &&
        (bias->shape != Shape{weight.shape[0]} ||
         bias->split != (split == ProjectionSplit::column ? weight.split : std::nullopt))) {
      throw bad_input("{} must have an entry for each output of {}, and be split as those are", bias->name,
                      weight.name);
    }
  }
  if (outputs > max_linear_outputs) {
    throw bad_input("it has {} outputs, but may have at most {}", outputs, max_linear_outputs);
  }
  return {.weight = weights, .bias = biases, .split = split};
}

// The GELU that alone reads a column-parallel layer, whose backward can then sum the gradient of the bias.
std::optional<Activation> fusable_activation(const Projection& projection, const NodeReader& node) {
  const GraphNode* user = node.only_user();
  if (projection.split != ProjectionSplit::column || projection.weight.count > 1 || user == nullptr ||
      user->op != "braid.activation" || !user->arguments.contains("kind")) {
    return std::nullopt;
  }
  const auto* kind = user->arguments.at("kind").get_if<std::string>();
  return kind != nullptr && kind->starts_with("gelu") ? graph_activation(*kind) : std::nullopt;
}

bool has_adapter_dropout(ParameterRef weights, const Context& context) {
  const std::vector<AdapterSpec>& adapters = context.parameters->spec().adapters;
  if (!context.training || adapters.empty() || adapters.front().dropout == 0) {
    return false;
  }
  return std::ranges::any_of(adapters, [&](const AdapterSpec& adapter) {
    return adapter.weight.first < weights.first + weights.count &&
           weights.first < adapter.weight.first + adapter.weight.count;
  });
}

Division division_of(ProjectionSplit split) {
  if (split == ProjectionSplit::none) {
    return Division::unsupported;
  }
  return split == ProjectionSplit::column ? Division::positions_to_features : Division::features_to_positions;
}

CompiledNode compile_linear(NodeReader& node) {
  const ParameterRef weights = node.parameter_stack("weights");
  const Projection projection = checked_projection(weights, node.parameter_stack("biases"), node);
  node.add_linear_layer(weights);
  const std::optional<Activation> activation = fusable_activation(projection, node);
  if (activation) {
    node.fuse_with_user();
  }
  const auto run = [=, input = node.input("input")](Frame& frame) {
    const Context& context = frame.context;
    const Tensor x = layer_operand(frame, input);
    require_features(x, context.parameters->shape({weights.first}).back());
    if (has_adapter_dropout(weights, context)) {
      require_shape(x.size(0) == frame.samples && (!frame.graph.packs || x.dim() == 3), x,
                    "lora.dropout needs [samples, positions, features]; set it to 0");
    }
    return NodeResults{activation ? activate(*activation, ColumnLinear(weights, projection.bias), x, context)
                                  : project(x, projection, context)};
  };
  return {.run = run, .is_traceable = true, .division = division_of(projection.split)};
}

// Integers that index something.
class IdInput {
 public:
  IdInput(NodeReader& node, const std::string& name)
      : slot_(node.input(name)), is_field_(node.producer_of(name) == "braid.field") {}

  // The data loader checks the range of a field. That of computed ids is checked here, unless the host would
  // have to wait for a GPU. The layers read no memory outside their operands in any case.
  Tensor within(Range allowed, const Frame& frame) const {
    const Tensor& given = frame.slots[slot_];
    if (!at::isIntegralType(given.scalar_type(), /*includeBool=*/false)) {
      throw bad_input("it takes integers, but was given {}", c10::toString(given.scalar_type()));
    }
    require_shape(given.numel() > 0, given, "it must have elements");
    Tensor ids = given.to(at::kLong).contiguous();
    if (is_field_ || !ids.is_cpu() || frame.context.trace != nullptr) {
      return ids;
    }
    const auto [least, most] = at::aminmax(ids);
    for (const int64_t id : {least.item<int64_t>(), most.item<int64_t>()}) {
      if (!allowed.contains(id)) {
        throw bad_input("it was given the id {}, but has only 0 to {}", id, allowed.end - 1);
      }
    }
    return ids;
  }

 private:
  int slot_;
  bool is_field_;
};

CompiledNode compile_embedding(NodeReader& node) {
  const ParameterRef weight = node.parameter("weight");
  const Shape& shape = node.declaration(weight).shape;
  if (shape.size() != 2) {
    throw node.must_be("weight", "a matrix");
  }
  const TokenEmbedding layer(weight, node.integer("padding_index", {-1, shape[0]}, -1));
  const auto run = [layer, ids = IdInput(node, "input"), rows = Range{0, shape[0]}](Frame& frame) {
    return NodeResults{layer(ids.within(rows, frame), frame.context)};
  };
  return {.run = run, .is_traceable = true};
}

CompiledNode compile_convolution(NodeReader& node) {
  constexpr int64_t largest = 255;
  const ParameterRef weight = node.parameter("weight");
  const GraphParameter& filters = node.declaration(weight);
  const Shape& shape = filters.shape;
  if (shape.size() != 4 || shape[2] != shape[3] || shape[2] % 2 == 0 || shape[2] > largest ||
      filters.axis > 1) {
    throw node.must_be(
        "weight", fmt::format("square filters of an odd size up to {}, with only channels split", largest));
  }
  const Convolution layer(weight, node.graph_symbols().spec.parameters[weight.first],
                          node.integer("stride", {1, largest + 1}, 1));
  const auto run = [layer, input = node.input("input")](Frame& frame) {
    return NodeResults{layer(layer_operand(frame, input), frame.context)};
  };
  return {.run = run, .is_traceable = true};
}

CompiledNode compile_predict_tokens(NodeReader& node) {
  const GraphField* targets = node.field_named("targets");
  if (!node.ends_model() || targets == nullptr || targets->is_real) {
    throw bad_input(
        "it must be the model's last node and its only output, and needs the integer field targets");
  }
  const ParameterRef weight = node.parameter("weight");
  const Projection projection = checked_projection(weight, node.optional_parameter("bias"), node);
  if (projection.split == ProjectionSplit::row) {
    throw node.must_be("weight", "split by its rows, or not at all");
  }
  const Shape shape = node.declaration(weight).shape;
  const OutputVocabulary vocab(shape[0], node.number("soft_cap", 0));
  if (vocab.soft_cap < 0) {
    throw node.must_be("soft_cap", "at least 0");
  }
  const auto run = [=, input = node.input("input")](Frame& frame) {
    const Tensor x = layer_operand(frame, input, /*dimensions=*/2);
    const Tensor& ids = frame.context.field("targets");
    require_features(x, shape[1]);
    require_shape(x.sizes().slice(0, x.dim() - 1) == ids.sizes(), x, "it takes a row for each target");
    Context context = frame.context;
    if (projection.split == ProjectionSplit::none) {
      context.tensor = {};
      context.tensor_group = nullptr;
    }
    frame.head_outputs = predict_tokens(ColumnLinear(weight, projection.bias), x, ids, vocab, context);
    return NodeResults{frame.head_outputs.at(loss_value)};
  };
  return {.run = run, .is_traceable = true};
}

CompiledNode compile_classify(NodeReader& node) {
  const auto run = [input = node.input("input"), targets = IdInput(node, "targets")](Frame& frame) {
    const Tensor logits = layer_operand(frame, input, /*dimensions=*/2);
    const Tensor ids = targets.within({INT64_MIN, logits.size(-1)}, frame);
    require_shape(logits.sizes().slice(0, logits.dim() - 1) == ids.sizes(), logits,
                  "it takes a row for each target");
    const Values sums = classify(logits, ids, frame.context);
    return NodeResults{sums.at(loss_value), sums.at(hits_value)};
  };
  return {.run = run, .result_count = 2, .is_traceable = true};
}

}  // namespace

OpTable weighted_ops() {
  return {{"braid.linear", compile_linear},
          {"braid.embedding", compile_embedding},
          {"braid.convolution", compile_convolution},
          {"braid.predict_tokens", compile_predict_tokens},
          {"braid.classify", compile_classify}};
}

}  // namespace braid::models
