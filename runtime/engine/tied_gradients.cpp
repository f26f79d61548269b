#include "runtime/engine/tied_gradients.h"

#include <ATen/ops/zeros_like.h>

#include <map>
#include <ranges>

#include "parallel/comm/strided_exchange.h"
#include "parallel/plan/stage_transfers.h"
#include "parallel/reshard.h"

namespace braid::runtime {

// Where the degrees differ, each other stage's gradient is resharded to this stage's layout, and all are
// added in the order of the stages.
parallel::Work reduce_tied_gradient(const parallel::Layout& layout, int bucket,
                                    parallel::MeshCoordinate place, const at::Tensor& held,
                                    parallel::Communicator& group) {
  if (parallel::has_one_tensor_degree(layout, bucket)) {
    return group.all_reduce(held);
  }
  std::map<int, at::Tensor> terms;
  for (const int stage : layout.stages_of(bucket)) {
    terms[stage] = stage == place.stage ? held : at::zeros_like(held);
  }
  std::vector<parallel::Message> sends;
  std::vector<parallel::Message> receives;
  const std::vector<parallel::MeshCoordinate> members = parallel::tied_group(layout, bucket, place);
  for (int peer = 0; peer < std::ssize(members); ++peer) {
    if (members[peer].stage == place.stage) {
      continue;
    }
    std::ranges::move(overlap_messages(peer, held, tied_overlaps(layout, bucket, place, members[peer]),
                                       &parallel::PieceOverlap::source),
                      std::back_inserter(sends));
    std::ranges::move(overlap_messages(peer, terms[members[peer].stage],
                                       tied_overlaps(layout, bucket, members[peer], place),
                                       &parallel::PieceOverlap::target),
                      std::back_inserter(receives));
  }
  return parallel::Work([held, terms, transfer = parallel::StridedExchange(sends, receives).start(group)] {
    transfer.wait();
    const at::Tensor& sum = terms.begin()->second;
    for (const at::Tensor& term : terms | std::views::values | std::views::drop(1)) {
      sum.add_(term);
    }
    held.copy_(sum);
  });
}

}  // namespace braid::runtime
