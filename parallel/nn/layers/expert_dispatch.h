// Expert parallelism: sends tokens to the ranks that hold their experts, and sums what comes back.
#pragma once

#include "parallel/nn/block.h"

namespace braid {

/// The tokens that have come to one rank.
struct ExpertArrivals {
  at::Tensor choices;  ///< [tokens, active] on the host. Some may be of other ranks' experts.
  /// How many choices would fall on this rank's experts if all were chosen equally.
  int64_t even_load = 0;
};

/// Where one micro-batch's tokens go. A token goes to a rank once, however many of its experts are there.
/// The constructor, `send` and `combine` are collective over the expert group. Without one, nothing moves.
class ExpertDispatch {
 public:
  /// `choices` are [tokens, active] on the host.
  ExpertDispatch(const at::Tensor& choices, int64_t experts, at::Device device, const Context& context);

  /// Call it once.
  ExpertArrivals take_arrivals() { return std::move(arrivals_); }

  /// From a row for each of this rank's tokens, to one for each that arrives.
  at::Tensor send(const at::Tensor& rows) const { return group_ != nullptr ? send(rows, order_) : rows; }
  /// The other way, adding each token's rows. They travel as `type`, and the argument and the result are
  /// wide.
  at::Tensor combine(at::Tensor rows, at::ScalarType type) const;

 private:
  at::Tensor group_by_rank(const at::Tensor& choices, int64_t experts, int parts);
  int64_t exchange_counts();
  at::Tensor send(const at::Tensor& rows, const at::Tensor& order) const;

  const kernels::Kernels* kernels_;
  parallel::Communicator* group_;
  int64_t tokens_;
  at::Tensor order_;               // The tokens that leave, rank by rank.
  std::vector<int64_t> sent_;      // By rank.
  std::vector<int64_t> received_;  // By rank.
  ExpertArrivals arrivals_;
};

}  // namespace braid
