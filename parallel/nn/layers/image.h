// The layers of image models, over [samples, channels, height, width]. Tensor ranks divide the channels.
#pragma once

#include "parallel/nn/layers/linear.h"

namespace braid {

namespace kernels {
struct PoolOptions;
}  // namespace kernels

/// How many channels an image has, and whether each tensor rank has only its share of them.
struct Channels {
  int64_t count = 0;
  bool is_divided = false;

  Features features() const { return {count, 1, "channel"}; }
};

/// A square convolution without a bias, padded by half its size. From replicated channels to divided ones it
/// is column-parallel, and back it is row-parallel. Between divided ones it all-reduces in both passes.
class Convolution {
 public:
  Convolution(const Scope& scope, Channels inputs, Channels outputs, int64_t size, int64_t stride = 1);
  /// Uses filters that are declared elsewhere, as `filters`. The channels that those divide are divided.
  Convolution(ParameterRef weight, const ParameterSpec& filters, int64_t stride);

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;

 private:
  Channels inputs_;
  Channels outputs_;
  int64_t size_;
  int64_t stride_;
  ParameterRef weight_;
};

/// In training it normalises each of the model's groups of samples separately, so that no split of the batch
/// changes the result. Once a step, the running statistics move towards the groups' mean by their
/// `ParameterSpec::momentum`.
class BatchNorm {
 public:
  BatchNorm(const Scope& scope, Channels channels, double epsilon = 1e-5);
  /// Uses parameters that are declared elsewhere. `weight` and `bias` may be empty.
  BatchNorm(ParameterRef weight, ParameterRef bias, ParameterRef mean, ParameterRef variance, double epsilon)
      : epsilon_(epsilon), weight_(weight), bias_(bias), mean_(mean), variance_(variance) {}

  at::Tensor operator()(const at::Tensor& x, const Context& context) const;
  /// With a ReLU after it, in the same pass. Backward reads the result, so do not change that in place.
  at::Tensor rectified(const at::Tensor& x, const Context& context) const;

 private:
  at::Tensor normalise(const at::Tensor& x, bool with_relu, const Context& context) const;

  double epsilon_;
  ParameterRef weight_;
  ParameterRef bias_;
  ParameterRef mean_;
  ParameterRef variance_;
};

/// The largest pixel of each window.
at::Tensor max_pool(const at::Tensor& x, const kernels::PoolOptions& options, const Context& context);
/// Halves each side, taking the largest of each 3 × 3 pixels.
at::Tensor max_pool(const at::Tensor& x, const Context& context);
/// Each channel's mean, as [samples, channels].
at::Tensor mean_pool(const at::Tensor& x, const Context& context);

}  // namespace braid
