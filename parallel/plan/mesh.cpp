#include "parallel/plan/mesh.h"

namespace braid::parallel {

Mesh::Mesh(const Plan& plan) : expert_holders_(plan.expert_replicas() * plan.expert), runs_(plan.rank_order) {
  const bool is_data_first = plan.placement == RankPlacement::data_first;
  const int replica_ranks = plan.ranks_per_replica();
  stages_.reserve(plan.pipeline);
  for (int index = 0, before = 0; index < plan.pipeline; before += plan.tensor_of(index++)) {
    Stage& stage = stages_.emplace_back(
        Stage{.first = is_data_first ? before * plan.replicas() : before, .ranks_before = before});
    const int replica_stride = is_data_first ? plan.tensor_of(index) : replica_ranks;
    const auto set = [&](Axis axis, Extent extent) { stage.axes[static_cast<size_t>(axis)] = extent; };
    set(Axis::tensor, {plan.tensor_of(index), 1});
    set(Axis::context, {plan.context, replica_stride});
    set(Axis::data, {plan.data, replica_stride * plan.context});
    set(Axis::replicas, {plan.replicas(), replica_stride});
    set(Axis::shard, {plan.shard_degree(), replica_stride});
    set(Axis::replicate, {plan.replicate_degree(), replica_stride * plan.shard_degree()});
    const int expert_shards = plan.expert_shard_degree();
    set(Axis::expert, {plan.expert, replica_stride});
    set(Axis::expert_shard, {expert_shards, replica_stride * plan.expert});
    set(Axis::expert_replicate,
        {plan.expert_replicas() / expert_shards, replica_stride * plan.expert * expert_shards});
  }
  for (const Range run : runs_) {
    for (auto rank = static_cast<int>(run.begin); rank < run.end; ++rank) {
      order_.push_back(rank);
    }
  }
}

MeshCoordinate Mesh::place_of(int rank) const {
  int position = runs_.empty() ? rank : 0;
  for (const Range run : runs_) {
    position += static_cast<int>(run.contains(rank) ? rank - run.begin : run.size());
    if (run.contains(rank)) {
      break;
    }
  }
  for (int stage = 0; stage < stage_count(); ++stage) {
    const auto [replicas, stride] = extent(Axis::replicas, stage);
    const int offset = position - stages_[stage].first;
    if (offset >= 0 && offset / stride < replicas && offset % stride < degree(Axis::tensor, stage)) {
      return {.stage = stage, .replica = offset / stride, .tensor = offset % stride};
    }
  }
  return {.stage = stage_count()};
}

bool Mesh::is_left_over(Axis axis, int replica) const {
  return replica >= expert_holders_ &&
         (axis == Axis::expert || axis == Axis::expert_shard || axis == Axis::expert_replicate);
}

Share Mesh::share(Axis axis, MeshCoordinate place) const {
  if (place.stage == stage_count()) {
    return {};
  }
  const auto [degree, stride] = extent(axis, place.stage);
  if (is_left_over(axis, place.replica)) {
    return axis == Axis::expert ? Share{degree + place.replica - expert_holders_, degree} : Share();
  }
  const int offset = axis == Axis::tensor ? place.tensor : position_of(place) - stages_[place.stage].first;
  return {offset / stride % degree, degree};
}

std::vector<int> Mesh::group(Axis axis, MeshCoordinate place) const {
  const int stride = extent(axis, place.stage).stride;
  auto [own, size] = share(axis, place);
  if (axis == Axis::expert && place.replica - own + size == expert_holders_) {
    size += degree(Axis::replicas, place.stage) - expert_holders_;
  }
  const int first = position_of(place) - own * stride;
  std::vector<int> ranks(size);
  for (int index = 0; index < size; ++index) {
    ranks[index] = rank_in_row(first + index * stride);
  }
  return ranks;
}

std::vector<int> Mesh::all_groups(Axis axis, int stage) const {
  const auto [replicas, replica_stride] = extent(Axis::replicas, stage);
  const auto [degree, stride] = extent(axis, stage);
  const int tensor_degree = extent(Axis::tensor, stage).degree;
  std::vector<int> ranks;
  ranks.reserve(static_cast<size_t>(replicas) * tensor_degree);
  for (int replica = 0; replica < replicas && !is_left_over(axis, replica); ++replica) {
    if (axis != Axis::tensor && replica * replica_stride / stride % degree != 0) {
      continue;
    }
    for (int tensor = 0; tensor < (axis == Axis::tensor ? 1 : tensor_degree); ++tensor) {
      const int first = position_of({stage, replica, tensor});
      for (int index = 0; index < degree; ++index) {
        ranks.push_back(rank_in_row(first + index * stride));
      }
    }
  }
  return ranks;
}

std::vector<int> Mesh::pipeline_group(int replica) const {
  std::vector<int> ranks;
  for (int stage = 0; stage < stage_count(); ++stage) {
    for (int tensor = 0; tensor < degree(Axis::tensor, stage); ++tensor) {
      ranks.push_back(rank_at({stage, replica, tensor}));
    }
  }
  return ranks;
}

}  // namespace braid::parallel
