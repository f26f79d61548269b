#include "runtime/engine/plan_groups.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "parallel/comm/agreement.h"
#include "parallel/plan/stage_transfers.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

// NCCL chooses the same way for all transfers from this size on.
constexpr int64_t largest_worth_trying = 256 * mebibyte;

int64_t largest_transfer(const parallel::Layout& layout) {
  const ModelSpec& spec = layout.spec();
  int64_t bytes = 0;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    for (const int stage : layout.stages_of(bucket)) {
      bytes = std::max(bytes, layout.size_of(stage, bucket) * element_bytes(spec.state_precision(bucket)));
    }
  }
  for (int cut = 1; cut < spec.block_count(); ++cut) {
    bytes = std::max(bytes, spec.live_bytes(cut) * layout.plan().micro_batch);
  }
  return std::min(bytes, largest_worth_trying);
}

// The halves of an all-reduce are a reduce-scatter and an all-gather.
void try_collectives(parallel::Communicator& group, bool sums_whole, bool has_halves,
                     const at::Tensor& zeros) {
  if (group.size() == 1) {
    return;
  }
  const at::Tensor data = zeros.narrow(0, 0, zeros.numel() / group.size() * group.size());
  if (sums_whole) {
    group.all_reduce(data).wait();
  }
  if (!has_halves) {
    return;
  }
  group.reduce_scatter(data).wait();
  group.all_gather(data).wait();
}

// Every message has a part of `zeros` to itself, whose length does not depend on the rank.
void try_exchange(parallel::Communicator& group, const std::vector<int>& receivers,
                  const std::vector<int>& senders, const at::Tensor& zeros) {
  const int64_t length = zeros.numel() / (int64_t{2} * group.size());
  const auto with = [&](const std::vector<int>& peers, int first_part) {
    std::vector<parallel::Message> messages;
    messages.reserve(peers.size());
    for (const int peer : peers) {
      messages.push_back({peer, zeros.narrow(0, (first_part + peer) * length, length)});
    }
    return messages;
  };
  group.exchange(with(receivers, 0), with(senders, group.size())).wait();
}

void try_all_to_all(parallel::Communicator& group, const at::Tensor& zeros) {
  std::vector<int> peers(group.size());
  std::iota(peers.begin(), peers.end(), 0);
  std::erase(peers, group.rank());
  try_exchange(group, peers, peers, zeros);
}

// The ranks of the stage in one `direction` that a rank may exchange activations with. Only an interleaved
// pipeline goes from its last stage to its first.
std::vector<int> neighbours(const parallel::Layout& layout, parallel::MeshCoordinate place, int direction) {
  const parallel::Plan& plan = layout.plan();
  const int stage = (place.stage + direction + plan.pipeline) % plan.pipeline;
  std::vector<int> peers;
  if (plan.rounds() == 1 && stage != place.stage + direction) {
    return peers;
  }
  for (int tensor = 0; tensor < plan.tensor_of(stage); ++tensor) {
    if (tensor == place.tensor || plan.tensor_of(stage) != plan.tensor_of(place.stage)) {
      peers.push_back(layout.mesh().pipeline_index(stage, tensor));
    }
  }
  return peers;
}

void try_tied(parallel::Communicator& group, const parallel::Layout& layout, int bucket,
              parallel::MeshCoordinate place, const at::Tensor& zeros) {
  if (parallel::has_one_tensor_degree(layout, bucket)) {
    return try_collectives(group, /*sums_whole=*/true, /*has_halves=*/false, zeros);
  }
  const std::vector<parallel::MeshCoordinate> members = parallel::tied_group(layout, bucket, place);
  std::vector<int> receivers;
  std::vector<int> senders;
  for (int peer = 0; peer < std::ssize(members); ++peer) {
    if (members[peer].stage == place.stage) {
      continue;
    }
    if (!tied_overlaps(layout, bucket, place, members[peer]).empty()) {
      receivers.push_back(peer);
    }
    if (!tied_overlaps(layout, bucket, members[peer], place).empty()) {
      senders.push_back(peer);
    }
  }
  try_exchange(group, receivers, senders, zeros);
}

}  // namespace

PlanGroups::PlanGroups(const parallel::Layout& layout, parallel::Communicator& world)
    : place(layout.mesh().place_of(world.rank())) {
  const parallel::Mesh& mesh = layout.mesh();
  if (!layout.plan().uses(world.rank())) {
    return;
  }
  using enum parallel::Axis;
  std::vector used{tensor, shard, replicate};
  if (layout.plan().context > 1) {
    used.push_back(context);
  }
  if (layout.plan().expert > 1) {
    used.insert(used.end(), {expert, expert_shard, expert_replicate});
    // Only a guarded step uses this one, and only on the host.
    axes[replicas] = world.on_channel(parallel::Channel::training)->subgroup(mesh.group(replicas, place));
  }
  for (const parallel::Axis axis : used) {
    axes[axis] = world.subgroup(mesh.group(axis, place));
  }
  pipeline =
      world.subgroup(mesh.stage_count() > 1 ? mesh.pipeline_group(place.replica) : std::vector{world.rank()});
  std::map<std::vector<int>, std::shared_ptr<parallel::Communicator>> by_ranks;
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    if (!layout.is_tied_on(place.stage, bucket)) {
      continue;
    }
    std::vector<int> ranks;
    for (const parallel::MeshCoordinate& member : parallel::tied_group(layout, bucket, place)) {
      ranks.push_back(mesh.rank_at(member));
    }
    std::shared_ptr<parallel::Communicator>& group = by_ranks[ranks];
    if (!group) {
      group = world.subgroup(ranks);
    }
    tied[bucket] = group;
  }
}

void PlanGroups::warm_up(const parallel::Layout& layout, const kernels::Device& device,
                         parallel::Communicator& world) const {
  const parallel::Plan& plan = layout.plan();
  const bool has_transfers = !is_idle() && plan.ranks() > 1;
  const int64_t fewest = int64_t{2} * plan.ranks();
  const int64_t most = has_transfers ? largest_transfer(layout) / element_bytes(Precision::fp32) + fewest : 0;
  at::Tensor zeros;
  with_synced_allocations(world,
                          [&] { zeros = at::zeros({most}, at::device(device.id()).dtype(at::kFloat)); });
  for (int64_t count = most; count >= fewest; count /= 8) {
    const at::Tensor some = zeros.narrow(0, 0, count);
    try_collectives(along(parallel::Axis::tensor), /*sums_whole=*/true, /*has_halves=*/true, some);
    try_collectives(along(parallel::Axis::shard), plan.zero == 0, plan.zero > 0, some);
    try_collectives(along(parallel::Axis::replicate), /*sums_whole=*/true, /*has_halves=*/false, some);
    if (plan.context > 1) {
      try_all_to_all(along(parallel::Axis::context), some);
      try_collectives(along(parallel::Axis::context), layout.spec().dpo_beta.has_value(),
                      /*has_halves=*/false, some);
    }
    if (plan.expert > 1) {
      try_all_to_all(along(parallel::Axis::expert), some);
      try_collectives(along(parallel::Axis::expert_shard), plan.zero == 0, plan.zero > 0, some);
      try_collectives(along(parallel::Axis::expert_replicate), /*sums_whole=*/true, /*has_halves=*/false,
                      some);
    }
    for (const int direction : {1, -1}) {
      try_exchange(*pipeline, neighbours(layout, place, direction), neighbours(layout, place, -direction),
                   some);
    }
    for (const auto& [bucket, group] : tied) {
      try_tied(*group, layout, bucket, place, some);
    }
  }
}

}  // namespace braid::runtime
