#include "parallel/nn/layers/expert_routing.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/projection.h"
#include "parallel/nn/routing_totals.h"
#include "support/error.h"

namespace braid {
namespace {

using at::Tensor;

// Each token's experts are spread over all of them, and the next token takes the next ones.
Tensor even_choices(const Tensor& like, int64_t experts) {
  const Tensor spread = at::arange(like.size(1), like.options()).mul_(experts / like.size(1));
  return at::arange(like.size(0), like.options()).unsqueeze(1).add(spread).remainder_(experts);
}

}  // namespace

std::vector<int64_t> sample_rows(const Shape& x, const Context& context) {
  if (context.is_padding) {
    return {0};
  }
  if (context.stream == Stream::targets) {
    throw bad_input("a mixture of experts needs all of a sample's positions, not only those with a target");
  }
  if (const PackedRow* row = context.packed_row()) {
    return row->sample_starts;
  }
  std::vector<int64_t> starts(x.front() + 1);
  for (int64_t sample = 0; sample <= x.front(); ++sample) {
    starts[sample] = sample * (element_count(x) / x.front() / x.back());
  }
  return starts;
}

Routing::Routing(const MixtureOfExperts::Declaration& layer, const Tensor& x, const Context& context)
    : layer_(layer), context_(context) {
  const ExpertsConfig& config = layer.config;
  const Tensor logits = x.new_empty({rows_of(x).size(0), config.experts}, kernels::wide_type(x));
  context.kernels->matmul(logits, rows_of(x), context.parameters->weight(layer.router).t(), {});
  choices_ = context.kernels->top_k(logits, config.active);
  if (context.has_blank_data) {
    choices_ = even_choices(choices_, config.experts);
  }
  probabilities_ = logits.softmax(1);
  weights_ = probabilities_.gather(1, choices_);
  if (config.normalizes) {
    weights_.div_(weights_.sum(1, /*keepdim=*/true));
  }

  const std::vector<int64_t> starts = sample_rows(x.sizes().vec(), context);
  host_choices_ = choices_.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/true);
  host_choices_.slice(0, starts.back()).fill_(no_expert);
  if (context.training) {
    count_choices(starts);
  }
}

// A sample of T tokens, n of which choose an expert, has the loss E × Σ n / T × (Σ probability) / T.
void Routing::count_choices(const std::vector<int64_t>& starts) {
  const int64_t experts = layer_.config.experts;
  const int64_t active = layer_.config.active;
  const int64_t samples = std::ssize(starts) - 1;
  const Tensor counts = at::zeros({samples + 1, experts}, at::kDouble);
  const Tensor token_samples = at::full({choices_.size(0)}, samples, at::kLong);
  const auto* chosen = host_choices_.const_data_ptr<int64_t>();
  for (int64_t sample = 0; sample < samples; ++sample) {
    double* own = counts.data_ptr<double>() + sample * experts;
    std::for_each(chosen + starts[sample] * active, chosen + starts[sample + 1] * active,
                  [&](int64_t expert) { ++own[expert]; });
    std::fill_n(token_samples.data_ptr<int64_t>() + starts[sample], starts[sample + 1] - starts[sample],
                sample);
  }
  RoutingTotals* totals = context_.routing_totals;
  if (totals != nullptr) {
    totals->counts[layer_.index].narrow(0, 0, experts).add_(counts.sum(0));
  }
  if (context_.context_group != nullptr) {
    context_.context_group->all_reduce(counts).wait();
  }
  const Tensor lengths = counts.sum(1, /*keepdim=*/true).div_(active).clamp_min_(1);
  const at::Device device = probabilities_.device();
  sample_slopes_ =
      to_device(counts.mul_(experts).div_(lengths.square()).to(probabilities_.scalar_type()), device);
  token_samples_ = to_device(token_samples, device);
  if (totals != nullptr) {
    totals->balance_loss.add_(balance_slopes().mul_(probabilities_).sum(at::kDouble));
  }
}

void Routing::backward(const Tensor& x, const Tensor& dweights, const Tensor& dx) const {
  Tensor dchosen = dweights;
  if (layer_.config.normalizes) {
    dchosen = dweights.sub(dweights.mul(weights_).sum(1, /*keepdim=*/true))
                  .div_(probabilities_.gather(1, choices_).sum(1, /*keepdim=*/true));
  }
  const Tensor slopes = at::zeros_like(probabilities_).scatter_(1, choices_, dchosen);
  if (const double scale = layer_.config.balance_loss * context_.balance_gradient; scale != 0) {
    slopes.add_(balance_slopes(), scale);
  }
  const Tensor dlogits = slopes.sub_(slopes.mul(probabilities_).sum(1, /*keepdim=*/true))
                             .mul_(probabilities_)
                             .to(x.scalar_type());
  if (context_.parameters->is_trained(layer_.router)) {
    add_weight_gradient(layer_.router, dlogits, x, context_);
  }
  if (context_.tensor.index == 0) {
    context_.kernels->matmul(dx, dlogits, context_.parameters->weight(layer_.router), {.accumulate = true});
  }
}

}  // namespace braid
