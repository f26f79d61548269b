// What the ops that run a layer of the kit have in common. The kernels trust their operands, and a graph's
// shapes may depend on the micro-batch and on its data, so every run checks them.
#pragma once

#include "models/imported/node_reader.h"
#include "parallel/nn/layers/pointwise.h"

namespace braid::models {

/// A slot's tensor, made contiguous. It must have the model's type, some elements, and at least `dimensions`.
at::Tensor layer_operand(const Frame& frame, int slot, int64_t dimensions = 1);

/// Throws bad input, which gives the shape of `x` and the `rule`, unless that `holds`.
void require_shape(bool holds, const at::Tensor& x, std::string_view rule);
void require_features(const at::Tensor& x, int64_t features);
void require_same_shape(const at::Tensor& x, const at::Tensor& other);
/// Dropout is keyed by sample, and in a packed row by token, so those must come first.
void require_keyed_rows(const at::Tensor& x, const Frame& frame);

/// The argument `rate` of a dropout.
double read_rate(NodeReader& node);

/// From the arguments `rate` and `site`. If the rate is over 0, no other node may have the site.
struct DropoutSite {
  explicit DropoutSite(NodeReader& node);

  double rate;
  std::string name;
};

/// Nothing unless it is one of the format's.
std::optional<Activation> graph_activation(const std::string& kind);

}  // namespace braid::models
