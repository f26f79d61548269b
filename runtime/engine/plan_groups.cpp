#include "runtime/engine/plan_groups.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "support/units.h"

namespace braid::runtime {
namespace {

// NCCL chooses the same way for all transfers from this size on.
constexpr int64_t largest_worth_trying = 256 * mebibyte;

int64_t largest_transfer(const parallel::Layout& layout) {
  const ModelSpec& spec = layout.spec();
  int64_t bytes = 0;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    bytes = std::max(bytes, layout.size_of(bucket) * element_bytes(spec.state_precision(bucket)));
  }
  for (int cut = 1; cut < spec.block_count(); ++cut) {
    bytes = std::max(bytes, spec.live_bytes(cut) * layout.plan().micro_batch);
  }
  return std::min(bytes, largest_worth_trying);
}

// The halves of an all-reduce are a reduce-scatter and an all-gather.
void try_collectives(parallel::Communicator* group, bool sums_whole, bool has_halves,
                     const at::Tensor& zeros) {
  if (group == nullptr || group->size() == 1) {
    return;
  }
  const at::Tensor data = zeros.narrow(0, 0, zeros.numel() / group->size() * group->size());
  if (sums_whole) {
    group->all_reduce(data).wait();
  }
  if (!has_halves) {
    return;
  }
  group->reduce_scatter(data).wait();
  group->all_gather(data).wait();
}

// A round for each direction. Only an interleaved pipeline goes from its last stage to its first.
void try_neighbours(parallel::Communicator& stages, bool wraps, const at::Tensor& zeros) {
  const std::vector<at::Tensor> halves = zeros.chunk(2);
  for (const int direction : {1, -1}) {
    const auto with = [&](int peer, const at::Tensor& data) -> std::vector<parallel::Message> {
      if (!wraps && (peer < 0 || peer >= stages.size())) {
        return {};
      }
      return {{(peer + stages.size()) % stages.size(), data}};
    };
    stages.exchange(with(stages.rank() + direction, halves[0]), with(stages.rank() - direction, halves[1]))
        .wait();
  }
}

}  // namespace

PlanGroups::PlanGroups(const parallel::Layout& layout, parallel::Communicator& world)
    : place(layout.plan().place_of(world.rank())) {
  const parallel::Plan& plan = layout.plan();
  if (!plan.uses(world.rank())) {
    return;
  }
  tensor = world.subgroup(plan.tensor_group(place));
  shard = world.subgroup(plan.shard_group(place));
  if (plan.replicate_degree() > 1) {
    copy = world.subgroup(plan.replicate_group(place));
  }
  std::vector<int> stages(plan.pipeline);
  std::iota(stages.begin(), stages.end(), 0);
  pipeline = world.subgroup(plan.stage_group(place, stages));
  std::map<std::vector<int>, std::shared_ptr<parallel::Communicator>> by_stages;
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    if (!layout.is_tied_on(place.stage, bucket)) {
      continue;
    }
    std::shared_ptr<parallel::Communicator>& group = by_stages[layout.stages_of(bucket)];
    if (!group) {
      group = world.subgroup(plan.stage_group(place, layout.stages_of(bucket)));
    }
    tied[bucket] = group;
  }
}

void PlanGroups::warm_up(const parallel::Layout& layout, const kernels::Device& device) const {
  const parallel::Plan& plan = layout.plan();
  if (is_idle() || plan.ranks() == 1) {
    return;
  }
  const auto element = static_cast<int64_t>(sizeof(float));
  const int64_t fewest = round_up(plan.ranks(), 2);
  const at::Tensor zeros = at::zeros({round_up(largest_transfer(layout) / element + fewest, 2)},
                                     at::device(device.id()).dtype(at::kFloat));
  for (int64_t count = zeros.numel(); count >= fewest; count /= 8) {
    const at::Tensor some = zeros.narrow(0, 0, count / 2 * 2);
    try_collectives(tensor.get(), /*sums_whole=*/true, /*has_halves=*/true, some);
    try_collectives(shard.get(), plan.zero == 0, plan.zero > 0, some);
    try_collectives(copy.get(), /*sums_whole=*/true, /*has_halves=*/false, some);
    if (plan.pipeline > 1) {
      try_neighbours(*pipeline, plan.rounds() > 1, some);
    }
    for (const auto& [bucket, group] : tied) {
      try_collectives(group.get(), /*sums_whole=*/true, /*has_halves=*/false, some);
    }
  }
}

}  // namespace braid::runtime
