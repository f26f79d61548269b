// LoRA's part of a linear layer: y += scale × B × A × dropout(x).
#pragma once

#include "parallel/nn/cost_tracer.h"
#include "parallel/nn/layers/projection.h"

namespace braid {

/// The adapters on one use of a linear layer. Inputs, outputs and their gradients are as in the layer's own
/// products: all positions, and this tensor rank's features. The "hidden" values are scale × A × dropout(x)
/// of all the adapters, side by side, with a row for each position.
///
/// A column layer replicates A and splits B, and a row layer splits A and replicates B. The adapters' terms
/// are then partial sums exactly where the layer's are, so they need no collective of their own. Only the
/// replicated factor's gradient does: see `add_weight_gradients`.
class LayerAdapters {
 public:
  /// There are none unless the context uses adapters. It must be passed to each call again.
  LayerAdapters(const Projection& projection, const Context& context);

  explicit operator bool() const { return !factors_a_.empty(); }
  /// Whether `add_weight_gradients` reads the input.
  bool needs_input(const Context& context) const;
  /// Adds their costs to those of a layer with this input.
  void add_costs(Operation& operation, const Shape& input, const Context& context) const;

  /// Adds to `y`, and returns the hidden values.
  at::Tensor forward(const at::Tensor& y, const at::Tensor& x, const Context& context) const;
  /// Adds to `dx`, which it may replace, and returns the gradient of A × dropout(x).
  at::Tensor backward(at::Tensor& dx, const at::Tensor& dy, const Context& context) const;
  /// Collective. It first sums `hidden` or `dhidden` over the tensor group, in place, so that each rank
  /// computes the replicated factor's gradient from the same bits.
  void add_weight_gradients(const at::Tensor& x, const at::Tensor& hidden, const at::Tensor& dhidden,
                            const at::Tensor& dy, const Context& context) const;

 private:
  // One product. Several adapters' A matrices are stacked, unless each has a dropout mask of its own.
  struct FactorA {
    ParameterRef weight;
    Range hidden;
    const AdapterSpec* adapter = nullptr;
  };

  struct FactorB {
    ParameterRef weight;
    Range hidden;
    Range outputs;
  };

  void add(const AdapterSpec& adapter, ParameterRef stack, const Context& context);
  int64_t width() const { return factors_a_.back().hidden.end; }
  const AdapterSpec& first() const { return *factors_a_.front().adapter; }
  bool drops(const Context& context) const { return context.training && first().dropout > 0; }
  bool sums_hidden(const Context& context) const;
  at::Tensor dropped(const at::Tensor& x, const at::Tensor& residual, const FactorA& factor,
                     const Context& context) const;

  ProjectionSplit split_;
  std::vector<FactorA> factors_a_;
  std::vector<FactorB> factors_b_;
};

}  // namespace braid
