#include "parallel/nn/layers/expert_costs.h"

#include <cmath>

#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/expert_products.h"
#include "parallel/nn/layers/expert_routing.h"
#include "parallel/nn/sequence_parallel.h"
#include "support/error.h"

namespace braid {
namespace {

constexpr int64_t index_bytes = sizeof(int64_t);

class ExpertCosts {
 public:
  ExpertCosts(const MixtureOfExperts::Declaration& layer, const at::Tensor& x, const Context& context)
      : layer_(layer),
        context_(context),
        trace_(*context.trace),
        full_(x.sizes().vec()),
        narrow_(x.element_size()),
        wide_(static_cast<int64_t>(c10::elementSize(kernels::wide_type(x)))),
        ranks_(context.expert_part.parts),
        senders_(ranks_ + context.spare_replicas),
        active_(layer.config.active),
        own_experts_(context.parameters->shape(layer.down)[0]),
        features_(context.parameters->shape(layer.down)[2]) {
    if (context.divided_positions > 0) {
      full_[1] = context.divided_positions;
    }
    tokens_ = element_count(full_) / full_.back();
  }

  Operation operation(const at::Tensor& x) const {
    const auto flops = [&](int64_t rows, int64_t outputs) {
      return 2.0 * static_cast<double>(rows) * static_cast<double>(outputs * full_.back());
    };
    const auto if_frozen = [&](ParameterRef weight, double value) {
      return context_.parameters->is_trained(weight) ? 0 : value;
    };
    const double router = flops(tokens_, layer_.config.experts);
    const double down = flops(even_rows(), features_);
    const int64_t chunks = ceil_div(even_rows(), choices_per_chunk(even_rows(), *context_.kernels));
    constexpr int routing_calls = 12;
    constexpr int calls_per_chunk = 4;
    return {
        .inputs = {x},
        .output = x.sizes().vec(),
        .saves_inputs = true,
        .weight = layer_.gate_up,
        .bias = layer_.down,
        .flops = router + 3 * down,
        .saved_bytes = saved_bytes(),
        .collective_scratch_bytes = scratch_bytes(),
        .is_linear = true,
        .frozen_flops = if_frozen(layer_.router, router) + if_frozen(layer_.gate_up, 2 * down) +
                        if_frozen(layer_.down, down),
        .expert_flops = 3 * down,
        .kernel_calls = static_cast<int>(routing_calls + 2 * own_experts_ + calls_per_chunk * chunks),
        .streamed_bytes = trace_.bytes(context_.parameters->shape(layer_.down)) + row_bytes(4 * even_rows())};
  }

  // In the order of ExpertPass.
  void record_collectives() const {
    const int64_t sent = expected_sends();
    const auto exchange = [&](int64_t bytes) {
      return ranks_ > 1 ? std::optional(Collective{CollectiveKind::all_to_all, bytes, parallel::Axis::expert})
                        : std::nullopt;
    };
    std::optional<Collective> gather;
    Collective sum{CollectiveKind::all_reduce, row_bytes(tokens_)};
    if (context_.divided_positions > 0) {
      sum = {CollectiveKind::reduce_scatter,
             context_.tensor.parts * trace_.bytes(part_of(full_, context_.tensor))};
      gather = {CollectiveKind::all_gather, sum.bytes};
    }
    const int64_t count_rows = std::ssize(sample_rows(full_, context_));
    std::optional<Collective> counts;
    if (context_.context_part.parts > 1) {
      counts = {CollectiveKind::all_reduce, count_rows * layer_.config.experts * int64_t{sizeof(double)},
                parallel::Axis::context};
    }
    const std::optional<Collective> rows = exchange(row_bytes(sent));
    const std::optional<Collective> weights = exchange(sent * active_ * wide_);
    for (const std::optional<Collective>& forward :
         {gather, counts, exchange(2 * ranks_ * index_bytes), exchange(sent * active_ * index_bytes), weights,
          rows, rows, std::optional(sum)}) {
      trace_.record_collectives(forward, {});
    }
    const Collective weight_sum{CollectiveKind::all_reduce, tokens_ * active_ * wide_};
    for (const std::optional<Collective>& backward :
         {std::optional(sum), std::optional(weight_sum), weights, rows, rows, rows, gather, gather}) {
      trace_.record_collectives({}, backward);
    }
  }

 private:
  int64_t row_bytes(int64_t rows) const { return rows * full_.back() * narrow_; }
  int64_t wide_row_bytes(int64_t rows) const { return rows * full_.back() * wide_; }

  int64_t even_rows() const {
    return ceil_div(senders_ * tokens_ * active_ * own_experts_, layer_.config.experts);
  }
  // At worst, every token of the group chooses as many of this rank's experts as it can.
  int64_t most_arrivals() const { return senders_ * tokens_; }
  int64_t most_rows() const { return most_arrivals() * std::min(active_, own_experts_); }
  int64_t most_sends() const { return ranks_ > 1 ? tokens_ * std::min(active_, ranks_) : 0; }

  int64_t expected_sends() const {
    const double misses_a_rank = std::pow(1 - 1 / static_cast<double>(ranks_), static_cast<double>(active_));
    return std::llround(static_cast<double>(ranks_ * tokens_) * (1 - misses_a_rank));
  }

  int64_t saved_bytes() const {
    const int64_t routing =
        tokens_ * (layer_.config.experts * wide_ + active_ * (wide_ + index_bytes) + index_bytes);
    const int64_t dispatch = ranks_ > 1 ? most_sends() * index_bytes + most_arrivals() * active_ * wide_ : 0;
    const int64_t kept = std::min(most_rows(), kept_choices(even_rows()));
    return routing + dispatch + 2 * most_rows() * index_bytes + kept * 2 * features_ * narrow_;
  }

  // Backward's. It has the arrivals' wide gradients throughout, first beside a chunk, and then as they
  // return.
  int64_t scratch_bytes() const {
    const int64_t chunk_rows = std::min(most_rows(), choices_per_chunk(even_rows(), *context_.kernels));
    const int64_t inner_widths = 6 + 2 * wide_ / narrow_;
    const int64_t chunk = row_bytes(2 * chunk_rows) + wide_row_bytes(chunk_rows) +
                          inner_widths * chunk_rows * features_ * narrow_;
    const int64_t routing = 3 * tokens_ * layer_.config.experts * wide_;
    const int64_t gathered = context_.divided_positions > 0 ? row_bytes(5 * tokens_) : 0;
    if (ranks_ == 1) {
      return gathered + wide_row_bytes(tokens_) + std::max(chunk, routing);
    }
    const int64_t arrivals = row_bytes(2 * most_arrivals()) + wide_row_bytes(most_arrivals()) +
                             most_arrivals() * active_ * (wide_ + index_bytes);
    const int64_t returning = row_bytes(most_sends()) + wide_row_bytes(most_sends() + tokens_);
    return gathered + arrivals + std::max({chunk, returning, routing});
  }

  const MixtureOfExperts::Declaration& layer_;
  const Context& context_;
  CostTracer& trace_;
  Shape full_;  // Of the input, with all positions.
  int64_t narrow_;
  int64_t wide_;
  int64_t ranks_;  // Those that hold experts.
  int64_t senders_;
  int64_t active_;
  int64_t own_experts_;
  int64_t features_;
  int64_t tokens_ = 0;
};

}  // namespace

at::Tensor record_experts(const MixtureOfExperts::Declaration& layer, const at::Tensor& x,
                          const Context& context) {
  if (x.dim() < 2 || x.size(-1) != layer.config.hidden) {
    throw bad_input("a mixture of experts of {} inputs was given {}", layer.config.hidden, x.size(-1));
  }
  CostTracer& trace = *context.trace;
  trace.use_once(layer.name);
  trace.use(layer.router);
  const ExpertCosts costs(layer, x, context);
  costs.record_collectives();
  return trace.record(costs.operation(x));
}

}  // namespace braid
