#include "parallel/nn/layers/expert_products.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>

#include <numeric>
#include <span>

#include "parallel/nn/layer_support.h"

namespace braid {
namespace {

using at::Tensor;

// One matrix for each expert. The gate's rows and the up projection's are one matrix.
Tensor as_matrices(const Tensor& parameter) { return parameter.flatten(1, -2); }

// Adds to the gradient of a stack of experts, unless it is frozen. Where that has no value yet, each expert's
// first product replaces its matrix.
class StackGradient {
 public:
  StackGradient(ParameterRef weight, const Context& context) : kernels_(context.kernels) {
    if (context.parameters->is_trained(weight)) {
      const auto [gradient, has_value] = context.parameters->gradient_to_write(weight);
      matrices_ = as_matrices(gradient);
      has_value_.assign(matrices_.size(0), has_value);
    }
  }

  void add(const Tensor& dy, const Tensor& x, std::vector<kernels::RowGroup> groups) {
    if (!matrices_.defined()) {
      return;
    }
    for (kernels::RowGroup& group : groups) {
      group.accumulate = has_value_[group.matrix];
      has_value_[group.matrix] = true;
    }
    kernels_->grouped_outer_products(matrices_, dy, x, groups);
  }

  void zero_idle_experts() const {
    for (int64_t expert = 0; expert < std::ssize(has_value_); ++expert) {
      if (!has_value_[expert]) {
        matrices_[expert].zero_();
      }
    }
  }

 private:
  const kernels::Kernels* kernels_;
  Tensor matrices_;
  std::vector<bool> has_value_;
};

}  // namespace

// A counting sort, which keeps each expert's tokens in order.
ExpertProducts::ExpertProducts(const MixtureOfExperts::Declaration& layer, const ExpertArrivals& arrivals,
                               Tensor weights, const Context& context)
    : layer_(layer),
      context_(context),
      gate_(layer.config.activation == Activation::geglu ? kernels::Gate::gelu : kernels::Gate::silu),
      weights_(std::move(weights)),
      rows_to_keep_(c10::GradMode::is_enabled() ? kept_choices(arrivals.even_load) : 0) {
  const Range own = split(layer.config.experts, context.expert_part);
  const std::span chosen(arrivals.choices.const_data_ptr<int64_t>(), arrivals.choices.numel());
  std::vector<int64_t> counts(own.size());
  for (const int64_t expert : chosen) {
    if (own.contains(expert)) {
      ++counts[expert - own.begin];
    }
  }
  const int64_t total = std::reduce(counts.begin(), counts.end());
  if (total == 0) {
    return;
  }
  std::vector<int64_t> next(own.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), int64_t{0});
  const Tensor rows = at::empty({2, total}, at::kLong);
  auto* tokens = rows.data_ptr<int64_t>();
  for (int64_t place = 0; place < std::ssize(chosen); ++place) {
    if (own.contains(chosen[place])) {
      const int64_t row = next[chosen[place] - own.begin]++;
      tokens[row] = place / layer.config.active;
      tokens[total + row] = place;
    }
  }
  cut_into_chunks(counts, to_device(rows, weights_.device()),
                  choices_per_chunk(arrivals.even_load, *context.kernels));
}

// An expert's rows are divided only if they alone are too many, as each product has to read all its weights.
void ExpertProducts::cut_into_chunks(const std::vector<int64_t>& counts, const Tensor& rows, int64_t most) {
  for (int64_t expert = 0; expert < std::ssize(counts); ++expert) {
    const auto parts = static_cast<int>(ceil_div(counts[expert], most));
    for (int part = 0; part < parts; ++part) {
      const int64_t size = split(counts[expert], {part, parts}).size();
      if (chunks_.empty() || chunks_.back().groups.back().rows.end + size > most) {
        chunks_.emplace_back();
      }
      std::vector<kernels::RowGroup>& groups = chunks_.back().groups;
      const int64_t first = groups.empty() ? 0 : groups.back().rows.end;
      groups.push_back({.matrix = expert, .rows = {first, first + size}});
    }
  }
  int64_t first = 0;
  for (Chunk& chunk : chunks_) {
    const int64_t size = chunk.groups.back().rows.end;
    const Tensor own = rows.narrow(1, std::exchange(first, first + size), size);
    chunk.tokens = own[0];
    chunk.places = own[1];
  }
}

Tensor ExpertProducts::stack(ParameterRef weight) const {
  return as_matrices(context_.parameters->weight(weight));
}

Tensor ExpertProducts::product(const Chunk& chunk, const Tensor& x, const Tensor& stack) const {
  Tensor y = x.new_empty({x.size(0), stack.size(2)});
  context_.kernels->grouped_matmul(y, x, stack, chunk.groups);
  return y;
}

// The router's weight scales the down projection's input, so that backward does not need its output.
Tensor ExpertProducts::forward(const Tensor& x) {
  const kernels::Kernels& kernels = *context_.kernels;
  Tensor sums = x.new_zeros(x.sizes(), kernels::wide_type(x));
  for (Chunk& chunk : chunks_) {
    const Tensor gate_up = product(chunk, x.index_select(0, chunk.tokens), stack(layer_.gate_up).mT());
    const Tensor hidden = kernels.weighted_glu(gate_up, weights_.take(chunk.places), gate_);
    kernels.add_to_rows(sums, chunk.tokens, product(chunk, hidden, stack(layer_.down).mT()));
    if (gate_up.size(0) <= rows_to_keep_) {
      rows_to_keep_ -= gate_up.size(0);
      chunk.gate_up = gate_up;
    }
  }
  return sums;
}

ExpertProducts::Gradients ExpertProducts::backward(const Tensor& x, const Tensor& dy) && {
  const kernels::Kernels& kernels = *context_.kernels;
  Gradients gradients{.x = x.new_zeros(x.sizes(), kernels::wide_type(x)),
                      .weights = at::zeros_like(weights_)};
  if (chunks_.empty()) {
    return gradients;
  }
  StackGradient down(layer_.down, context_);
  StackGradient gate_up(layer_.gate_up, context_);
  for (Chunk& chunk : chunks_) {
    const Tensor input = x.index_select(0, chunk.tokens);
    if (!chunk.gate_up.defined()) {
      chunk.gate_up = product(chunk, input, stack(layer_.gate_up).mT());
    }
    Tensor doutput = dy.index_select(0, chunk.tokens);
    const kernels::WeightedGluGradients inner =
        kernels.weighted_glu_backward(product(chunk, doutput, stack(layer_.down)),
                                      std::exchange(chunk.gate_up, {}), weights_.take(chunk.places), gate_);
    down.add(std::exchange(doutput, {}), inner.output, chunk.groups);
    gate_up.add(inner.x, input, chunk.groups);
    gradients.weights.put_(chunk.places, inner.weights);
    kernels.add_to_rows(gradients.x, chunk.tokens, product(chunk, inner.x, stack(layer_.gate_up)));
  }
  down.zero_idle_experts();
  gate_up.zero_idle_experts();
  return gradients;
}

}  // namespace braid
