// Norms, activations, dropout, sums and pooling.
#include "models/imported/operands.h"
#include "models/imported/ops.h"
#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/image.h"
#include "parallel/nn/layers/split_norm.h"

namespace braid::models {
namespace {

using at::Tensor;

double read_epsilon(NodeReader& node) {
  const double epsilon = node.number("epsilon", NormOptions().epsilon);
  if (epsilon < 0) {
    throw node.must_be("epsilon", "at least 0");
  }
  return epsilon;
}

// Throws unless `other` is empty, or is a vector like `first`, and split like it.
void require_like(ParameterRef other, ParameterRef first, const NodeReader& node) {
  const GraphParameter& expected = node.declaration(first);
  if (expected.shape.size() != 1) {
    throw bad_input("{} must have one dimension", expected.name);
  }
  if (other &&
      (node.declaration(other).shape != expected.shape || node.declaration(other).split != expected.split)) {
    throw bad_input("{} must have the shape and the split of {}", node.declaration(other).name,
                    expected.name);
  }
}

struct GraphNorm {
  explicit GraphNorm(NodeReader& node)
      : weight(node.parameter("weight")),
        bias(node.optional_parameter("bias")),
        options{.centered = node.flag("centered", true),
                .epsilon = read_epsilon(node),
                .weight_offset = node.number("weight_offset", 0)},
        has_divided_rows(node.flag("divided_rows", false)),
        is_split(node.declaration(weight).split.has_value()) {
    require_like(bias, weight, node);
    if (is_split && has_divided_rows) {
      throw node.must_be("divided_rows", "false if its weight is split");
    }
  }

  Norm layer() const { return {weight, bias, options, has_divided_rows}; }

  Division division() const {
    if (has_divided_rows) {
      return Division::unsupported;
    }
    return is_split ? Division::features : Division::positions;
  }

  Tensor operand(const Frame& frame, int slot) const {
    Tensor x = layer_operand(frame, slot);
    require_features(x, frame.context.parameters->shape(weight)[0]);
    return x;
  }

  ParameterRef weight;
  ParameterRef bias;
  NormOptions options;
  bool has_divided_rows;
  bool is_split;
};

CompiledNode compile_norm(NodeReader& node) {
  const GraphNorm norm(node);
  const auto run = [norm, input = node.input("input")](Frame& frame) {
    const Tensor x = norm.operand(frame, input);
    return NodeResults{norm.is_split ? SplitNorm(norm.weight, norm.bias, norm.options)(x, frame.context)
                                     : norm.layer()(x, frame.context)};
  };
  return {.run = run, .is_traceable = true, .division = norm.division()};
}

CompiledNode compile_add_norm(NodeReader& node) {
  const GraphNorm norm(node);
  if (norm.is_split) {
    throw node.must_be("weight", "one that is not split");
  }
  const int input = node.input("input");
  const std::optional<int> residual = node.optional_input("residual");
  const DropoutSite site(node);
  if (!residual && site.rate > 0) {
    throw node.must_be("rate", "0 without a residual");
  }
  const auto run = [=, dropout = Dropout(site.name, site.rate)](Frame& frame) {
    const Tensor x = norm.operand(frame, input);
    if (!residual) {
      const NormedStream made = norm.layer().branch_from(x, frame.context);
      return NodeResults{made.normed, made.stream};
    }
    const Tensor stream = layer_operand(frame, *residual);
    require_same_shape(x, stream);
    if (site.rate > 0) {
      require_keyed_rows(x, frame);
    }
    const NormedStream made = norm.layer().branch_from_sum(stream, x, dropout, frame.context);
    return NodeResults{made.normed, made.stream};
  };
  return {.run = run, .result_count = 2, .is_traceable = true, .division = norm.division()};
}

CompiledNode compile_activation(NodeReader& node) {
  const std::optional<Activation> kind = graph_activation(node.text("kind"));
  if (!kind) {
    throw node.must_be("kind", "gelu, gelu_new, relu, swiglu or geglu");
  }
  const auto run = [kind = *kind, input = node.input("input")](Frame& frame) {
    const Tensor x = layer_operand(frame, input, /*dimensions=*/0);
    require_shape(!is_gated(kind) || (x.dim() > 0 && x.size(-1) % 2 == 0), x,
                  "a gate needs an even number of features");
    return NodeResults{x.dim() > 0 ? activate(kind, x, frame.context)
                                   : activate(kind, x.view(1), frame.context).squeeze()};
  };
  return {.run = run, .is_traceable = true, .division = Division::either};
}

class GraphDropout {
 public:
  explicit GraphDropout(NodeReader& node)
      : input_(node.input("input")),
        residual_(node.optional_input("residual")),
        split_(node.split("split")),
        site_(node),
        layer_(site_.name, site_.rate, divided_features(node.graph())) {}

  Division division() const {
    if (site_.rate == 0) {
      return Division::either;
    }
    return split_ ? Division::features : Division::positions;
  }

  NodeResults operator()(Frame& frame) const {
    const Tensor x = layer_operand(frame, input_);
    const Tensor residual = residual_ ? layer_operand(frame, *residual_) : Tensor();
    if (residual.defined()) {
      require_same_shape(x, residual);
    }
    // A packed row is masked token by token.
    if (site_.rate > 0 && frame.graph.packs && !split_ && x.dim() > 3) {
      return {
          masked(x.flatten(2), residual.defined() ? residual.flatten(2) : residual, frame).view(x.sizes())};
    }
    return {masked(x, residual, frame)};
  }

 private:
  std::optional<Features> divided_features(const Graph& graph) const {
    if (!split_ || site_.rate == 0) {
      return std::nullopt;
    }
    return Features{.count = graph.splits[*split_].count, .alignment = graph.splits[*split_].alignment};
  }

  Tensor masked(const Tensor& x, const Tensor& residual, const Frame& frame) const {
    if (site_.rate > 0) {
      require_keyed_rows(x, frame);
      require_shape(
          !split_ || (x.dim() > 1 && x.size(x.dim() == 3 ? 2 : 1) % frame.units(*split_).size() == 0), x,
          "its split does not divide that");
    }
    return residual.defined() ? layer_.add_to(residual, x, frame.context) : layer_(x, frame.context);
  }

  int input_;
  std::optional<int> residual_;
  std::optional<int> split_;
  DropoutSite site_;
  Dropout layer_;
};

CompiledNode compile_dropout(NodeReader& node) {
  const GraphDropout dropout(node);
  return {.run = dropout, .is_traceable = true, .division = dropout.division()};
}

// Every micro-batch masks it as the first sample of the batch.
CompiledNode compile_shared_dropout(NodeReader& node) {
  const Dropout layer(node.text("site"), read_rate(node));
  const auto run = [layer, input = node.input("input")](Frame& frame) {
    const Tensor x = layer_operand(frame, input, /*dimensions=*/0);
    if (frame.context.trace != nullptr) {
      // The layer would claim its site, which several blocks may have.
      return NodeResults{scale(x, 1, frame.context)};
    }
    Context context = frame.context;
    context.first_sample = 0;
    context.packing = nullptr;
    return NodeResults{layer(x.view({1, -1}), context).view(x.sizes())};
  };
  return {.run = run, .is_traceable = true};
}

CompiledNode compile_add(NodeReader& node) {
  const auto run = [input = node.input("input"), other = node.input("other")](Frame& frame) {
    const Tensor x = layer_operand(frame, input, /*dimensions=*/0);
    const Tensor y = layer_operand(frame, other, /*dimensions=*/0);
    require_same_shape(x, y);
    return NodeResults{add(x, y, frame.context)};
  };
  return {.run = run, .is_traceable = true, .division = Division::either};
}

CompiledNode compile_scale(NodeReader& node) {
  const auto run = [input = node.input("input"), factor = node.number("factor")](Frame& frame) {
    return NodeResults{scale(layer_operand(frame, input, /*dimensions=*/0), factor, frame.context)};
  };
  return {.run = run, .is_traceable = true, .division = Division::either};
}

CompiledNode compile_batch_norm(NodeReader& node) {
  if (node.graph().packs) {
    throw bad_input("it would mix the samples of a packed row");
  }
  const ParameterRef weight = node.optional_parameter("weight");
  const ParameterRef bias = node.optional_parameter("bias");
  const ParameterRef mean = node.parameter("mean", NodeReader::Role::statistic);
  const ParameterRef variance = node.parameter("variance", NodeReader::Role::statistic);
  for (const ParameterRef other : {weight, bias, variance}) {
    require_like(other, mean, node);
  }
  for (const ParameterRef statistic : {mean, variance}) {
    node.use_once("the statistic " + node.declaration(statistic).name);
  }
  const BatchNorm layer(weight, bias, mean, variance, read_epsilon(node));
  const auto run = [layer, mean, input = node.input("input"), relu = node.flag("relu", false)](Frame& frame) {
    const Tensor x = layer_operand(frame, input);
    require_shape(
        x.dim() == 4 && x.size(0) == frame.samples && x.size(1) == frame.context.parameters->shape(mean)[0],
        x, "it takes [samples, channels, height, width], with a channel for each statistic");
    return NodeResults{relu ? layer.rectified(x, frame.context) : layer(x, frame.context)};
  };
  return {.run = run, .is_traceable = true};
}

CompiledNode compile_max_pool(NodeReader& node) {
  constexpr int64_t largest = 255;
  const int64_t size = node.integer("size", {1, largest + 1});
  const kernels::PoolOptions options{.size = size,
                                     .stride = node.integer("stride", {1, largest + 1}),
                                     .padding = node.integer("padding", {0, size / 2 + 1}, 0)};
  const auto run = [options, input = node.input("input")](Frame& frame) {
    const Tensor x = layer_operand(frame, input);
    require_shape(x.dim() == 4 && std::min(x.size(2), x.size(3)) + 2 * options.padding >= options.size, x,
                  "it takes [samples, channels, height, width], no smaller than its window");
    return NodeResults{max_pool(x, options, frame.context)};
  };
  return {.run = run, .is_traceable = true};
}

}  // namespace

OpTable pointwise_ops() {
  return {{"braid.norm", compile_norm},
          {"braid.add_norm", compile_add_norm},
          {"braid.activation", compile_activation},
          {"braid.dropout", compile_dropout},
          {"braid.shared_dropout", compile_shared_dropout},
          {"braid.add", compile_add},
          {"braid.scale", compile_scale},
          {"braid.batch_norm", compile_batch_norm},
          {"braid.max_pool", compile_max_pool}};
}

}  // namespace braid::models
