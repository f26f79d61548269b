#include "parallel/nn/layers/expert_dispatch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <numeric>
#include <span>

#include "parallel/comm/all_to_all.h"
#include "parallel/nn/layer_support.h"
#include "parallel/nn/layers/expert_routing.h"

namespace braid {

using at::Tensor;

ExpertDispatch::ExpertDispatch(const Tensor& choices, int64_t experts, at::Device device,
                               const Context& context)
    : kernels_(context.kernels), group_(context.expert_group), tokens_(choices.size(0)) {
  if (group_ == nullptr) {
    arrivals_ = {.choices = choices, .even_load = choices.numel()};
    return;
  }
  const Tensor order = group_by_rank(choices, experts, context.expert_part.parts);
  const int64_t all_tokens = exchange_counts();
  const Range own = split(experts, context.expert_part);
  arrivals_ = {.choices = send(choices, order),
               .even_load = ceil_div(all_tokens * choices.size(1) * own.size(), experts)};
  if (context.has_blank_data) {
    arrivals_.choices.copy_(at::arange(own.begin, own.begin + choices.size(1), at::kLong));
  }
  order_ = to_device(order, device);
}

Tensor ExpertDispatch::group_by_rank(const Tensor& choices, int64_t experts, int parts) {
  std::vector<int> holders;  // By expert.
  for (int rank = 0; rank < parts; ++rank) {
    holders.resize(split(experts, {rank, parts}).end, rank);
  }
  std::vector<std::vector<int64_t>> by_rank(group_->size());
  const auto* chosen = choices.const_data_ptr<int64_t>();
  for (int64_t token = 0; token < tokens_; ++token) {
    for (const int64_t expert : std::span(chosen + token * choices.size(1), choices.size(1))) {
      if (expert == no_expert) {
        continue;
      }
      if (std::vector<int64_t>& list = by_rank[holders[expert]]; list.empty() || list.back() != token) {
        list.push_back(token);
      }
    }
  }
  std::vector<int64_t> order;
  for (const std::vector<int64_t>& list : by_rank) {
    sent_.push_back(std::ssize(list));
    order.insert(order.end(), list.begin(), list.end());
  }
  return at::tensor(order, at::kLong);
}

// Returns the number of tokens that the whole group has. A dry run's group delivers nothing, so each peer
// then seems to send as many as this rank has in all.
int64_t ExpertDispatch::exchange_counts() {
  const Tensor outgoing = at::empty({group_->size(), 2}, at::kLong).fill_(tokens_);
  const Tensor incoming = outgoing.clone();
  outgoing.select(1, 0).copy_(at::tensor(sent_, at::kLong));
  all_to_all(*group_, outgoing.unbind(), incoming.unbind()).wait();
  for (int rank = 0; rank < group_->size(); ++rank) {
    received_.push_back(incoming.const_data_ptr<int64_t>()[int64_t{2} * rank]);
  }
  return incoming.select(1, 1).sum().item<int64_t>();
}

Tensor ExpertDispatch::send(const Tensor& rows, const Tensor& order) const {
  Tensor arrived = rows.new_empty({std::reduce(received_.begin(), received_.end()), rows.size(1)});
  all_to_all(*group_, rows.index_select(0, order).split_with_sizes(sent_),
             arrived.split_with_sizes(received_))
      .wait();
  return arrived;
}

Tensor ExpertDispatch::combine(Tensor rows, at::ScalarType type) const {
  if (group_ == nullptr) {
    return rows;
  }
  rows = rows.to(type);
  const Tensor returned = rows.new_empty({order_.size(0), rows.size(1)});
  all_to_all(*group_, rows.split_with_sizes(received_), returned.split_with_sizes(sent_)).wait();
  rows.reset();
  Tensor sums = returned.new_zeros({tokens_, returned.size(1)}, kernels::wide_type(returned));
  kernels_->add_to_rows(sums, order_, returned);
  return sums;
}

}  // namespace braid
