// The router of a mixture of experts, and its load-balancing loss.
#pragma once

#include "parallel/nn/layers/experts.h"

namespace braid {

/// A choice that stands for none, as a padding token has.
inline constexpr int64_t no_expert = -1;

/// Where each sample's rows start among those of `x`, and where the last one's end. The rest are padding.
std::vector<int64_t> sample_rows(const Shape& x, const Context& context);

/// One micro-batch's choice of experts. It is computed in the wide type, and ties go to the lower index.
class Routing {
 public:
  /// Collective over the context group. It waits for the device, as the host needs the choices.
  Routing(const MixtureOfExperts::Declaration& layer, const at::Tensor& x, const Context& context);

  /// [tokens, active] on the host. Call it once.
  at::Tensor take_choices() { return std::move(host_choices_); }
  /// [tokens, active]: what each chosen expert's output is multiplied by.
  const at::Tensor& weights() const { return weights_; }

  /// Adds to the router's gradient, and on one tensor rank to `dx`, which is wide. `dweights` are the whole
  /// tensor group's.
  void backward(const at::Tensor& x, const at::Tensor& dweights, const at::Tensor& dx) const;

 private:
  void count_choices(const std::vector<int64_t>& starts);
  at::Tensor balance_slopes() const { return sample_slopes_.index_select(0, token_samples_); }

  const MixtureOfExperts::Declaration& layer_;
  Context context_;
  at::Tensor probabilities_;
  at::Tensor choices_;
  at::Tensor host_choices_;
  at::Tensor weights_;
  // The load-balancing loss is linear in the probabilities, with one row of slopes for each sample. The last
  // row is that of padding, and is zero.
  at::Tensor sample_slopes_;
  at::Tensor token_samples_;
};

}  // namespace braid
