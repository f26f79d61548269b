#include "models/imported/operands.h"

#include <fmt/ranges.h>

namespace braid::models {

using at::Tensor;

Tensor layer_operand(const Frame& frame, int slot, int64_t dimensions) {
  const Tensor& x = frame.slots[slot];
  if (x.scalar_type() != frame.type(ElementType::model)) {
    throw bad_input("it was given a tensor of {}, but takes the model's type, {}",
                    c10::toString(x.scalar_type()), c10::toString(frame.type(ElementType::model)));
  }
  require_shape(x.numel() > 0, x, "it must have elements");
  require_shape(x.dim() >= dimensions, x, "it needs more dimensions");
  return x.contiguous();
}

void require_shape(bool holds, const Tensor& x, std::string_view rule) {
  if (!holds) {
    throw bad_input("it was given the shape {}, but {}", x.sizes().vec(), rule);
  }
}

void require_features(const Tensor& x, int64_t features) {
  if (x.size(-1) != features) {
    throw bad_input("it was given the shape {}, but takes {} features", x.sizes().vec(), features);
  }
}

void require_same_shape(const Tensor& x, const Tensor& other) {
  if (x.sizes() != other.sizes()) {
    throw bad_input("it was given the shapes {} and {}, which must be equal", x.sizes().vec(),
                    other.sizes().vec());
  }
}

void require_keyed_rows(const Tensor& x, const Frame& frame) {
  require_shape(x.size(0) == frame.samples, x, "dropout needs the samples first");
  if (frame.graph.packs && frame.context.divided_positions == 0) {
    require_shape(x.dim() == 3 && x.size(1) == frame.positions, x,
                  "dropout in a model that packs needs [samples, positions, features]");
  }
}

double read_rate(NodeReader& node) {
  const double rate = node.number("rate", 0);
  if (rate < 0 || rate >= 1) {
    throw node.must_be("rate", "at least 0 and below 1");
  }
  return rate;
}

DropoutSite::DropoutSite(NodeReader& node) : rate(read_rate(node)), name(node.text("site", "")) {
  if (rate > 0) {
    node.use_once(fmt::format("the dropout site {:?}", name));
  }
}

std::optional<Activation> graph_activation(const std::string& kind) {
  static const std::map<std::string, Activation> kinds = {{"gelu", Activation::gelu},
                                                          {"gelu_new", Activation::gelu_new},
                                                          {"relu", Activation::relu},
                                                          {"swiglu", Activation::swiglu},
                                                          {"geglu", Activation::geglu}};
  const auto found = kinds.find(kind);
  return found != kinds.end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace braid::models
