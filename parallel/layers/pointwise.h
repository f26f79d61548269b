// The layers that treat each position by itself, and so are the same on every tensor rank.
#pragma once

#include "parallel/model.h"

namespace braid {

/// LayerNorm, with a bias, or RMSNorm, without.
class Norm {
 public:
  Norm(const Scope& scope, int64_t features, NormOptions options);
  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  NormOptions options_;
  ParameterRef weight_;
  ParameterRef bias_;
};

/// Dropout on whole rows. Its mask is keyed by its scope's name.
class Dropout {
 public:
  Dropout(const Scope& scope, double rate) : site_(scope.name()), rate_(rate) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;
  /// `residual` + dropout(`x`), in one pass.
  at::Tensor add_to(const at::Tensor& residual, const at::Tensor& x, const Context& context) const;

 private:
  std::string site_;
  double rate_;
};

at::Tensor gelu(const at::Tensor& x, const Context& context);

/// Each row of `x` is the gate, followed by what it gates.
at::Tensor swiglu(const at::Tensor& x, const Context& context);

}  // namespace braid
