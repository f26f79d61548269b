// Norms, dropout and activations, which treat each position independently, and so are the same on every
// tensor rank.
#pragma once

#include "kernels/norm_options.h"
#include "parallel/nn/layers/linear.h"

namespace braid {

namespace kernels {
struct DropoutMask;
}  // namespace kernels

class Dropout;

/// The residual stream, and its norm for the branch that leaves it there.
struct NormedStream {
  at::Tensor normed;
  at::Tensor stream;
};

/// LayerNorm, with a bias, or RMSNorm, without.
class Norm {
 public:
  Norm(const Scope& scope, int64_t features, NormOptions options = {});
  /// Uses parameters that are declared elsewhere, and `bias` may be empty. With `has_divided_rows` each
  /// tensor rank normalises different rows, such as its own heads, so backward sums the parameters'
  /// gradients.
  Norm(ParameterRef weight, ParameterRef bias, NormOptions options, bool has_divided_rows)
      : options_(options), weight_(weight), bias_(bias), has_divided_rows_(has_divided_rows) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

  /// Use the result's `stream` from here on in place of `x`. Backward then adds its gradient to the norm's in
  /// the same pass.
  NormedStream branch_from(const at::Tensor& x, const Context& context) const;
  /// The same from `residual` + dropout(`x`), which it computes in the same pass.
  NormedStream branch_from_sum(const at::Tensor& residual, const at::Tensor& x, const Dropout& dropout,
                               const Context& context) const;

 private:
  bool sums_over_ranks(const Context& context) const;
  at::Tensor normed(const at::Tensor& x, const Context& context) const;
  at::Tensor backward(const at::Tensor& x, const std::vector<at::Tensor>& gradients,
                      const Context& context) const;

  NormOptions options_;
  ParameterRef weight_;
  ParameterRef bias_;
  bool has_divided_rows_ = false;
};

/// Its mask is keyed by its scope's name.
class Dropout {
 public:
  /// `divided` is for an input of which each tensor rank has a part: of each row, or of an image's channels.
  Dropout(const Scope& scope, double rate, std::optional<Features> divided = {})
      : Dropout(scope.name(), rate, std::move(divided)) {}
  Dropout(std::string site, double rate, std::optional<Features> divided = {})
      : site_(std::move(site)), rate_(rate), divided_(std::move(divided)) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;
  /// `residual` + dropout(`x`), in one pass.
  at::Tensor add_to(const at::Tensor& residual, const at::Tensor& x, const Context& context) const;

 private:
  friend class Norm;

  kernels::DropoutMask mask_for(const Shape& rows, const Context& context) const;

  std::string site_;
  double rate_;
  std::optional<Features> divided_;
};

/// `gelu_new` is the form with tanh. For the last two, each row is a gate followed by what it gates.
enum class Activation { gelu_new, gelu, relu, swiglu, geglu };

inline bool is_gated(Activation activation) {
  return activation == Activation::swiglu || activation == Activation::geglu;
}

at::Tensor activate(Activation activation, const at::Tensor& x, const Context& context);
/// The activation of `linear(x)`. GELU's backward then also sums the gradient of that layer's bias.
at::Tensor activate(Activation activation, const ColumnLinear& linear, const at::Tensor& x,
                    const Context& context);

/// The tensors must have the same shape.
at::Tensor add(const at::Tensor& a, const at::Tensor& b, const Context& context);
at::Tensor scale(const at::Tensor& x, double factor, const Context& context);

}  // namespace braid
