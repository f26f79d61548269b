#include "planner/cost/topology.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

#include "support/random.h"

namespace braid::planner {
namespace {

// The part of a weight gradient's time that can hide a collective, as overlap is never perfect.
constexpr double overlap_efficiency = 0.5;

// A resource whose demands add up to no more than this cannot run short. It is 1, plus rounding.
constexpr double full_capacity = 1 + 1e-9;

// A replica's signature has a bit for each kind of device, and two for the placement, in a signed 64-bit
// number.
constexpr int device_bits = 60;

// Up to this many replicas that share cores are simulated separately, as one's smaller share speeds up the
// others.
constexpr int most_replicas_simulated_apart = 16;

void add_devices(TensorGroup& tensor_group, const Profile& profile, const std::vector<int>& ranks) {
  for (const int rank : ranks) {
    const int device = profile.ranks[rank].device;
    if (std::ranges::count(tensor_group.devices, device) == 0) {
      tensor_group.devices.push_back(device);
    }
  }
}

// Lists a plan's ranks in the order of each kind of group.
class RankGrid {
 public:
  RankGrid(const Profile& profile, const parallel::Plan& plan)
      : profile_(profile), plan_(plan), mesh_(plan) {}

  const parallel::Mesh& mesh() const { return mesh_; }

  // What all of a stage's tensor groups have in common.
  TensorGroup shared_by(int stage) const {
    TensorGroup shared{.activation_memory = plan_.activation_memory(stage),
                       .spare_replicas = plan_.replicas() % plan_.expert};
    for (const auto& [axis, links] : {std::pair(parallel::Axis::context, &shared.context_links),
                                      std::pair(parallel::Axis::expert, &shared.expert_links)}) {
      if (const int degree = mesh_.degree(axis, stage); degree > 1) {
        const std::vector<int> ranks = mesh_.all_groups(axis, stage);
        *links = all_to_all_links(profile_, ranks, degree);
        add_devices(shared, profile_, ranks);
      }
    }
    return shared;
  }

  // The tensor groups of some replicas.
  std::vector<int> on_stage(const std::vector<int>& replicas, int stage) const {
    const int degree = plan_.tensor_of(stage);
    std::vector<int> ranks;
    ranks.reserve(replicas.size() * degree);
    for (const int replica : replicas) {
      for (int tensor = 0; tensor < degree; ++tensor) {
        ranks.push_back(mesh_.rank_at({stage, replica, tensor}));
      }
    }
    return ranks;
  }

  // Pairs of their ranks on two stages, over which a transfer is spread: one for each rank of the smaller
  // group.
  std::vector<int> lanes(const std::vector<int>& replicas, int from, int to) const {
    const int count = std::min(plan_.tensor_of(from), plan_.tensor_of(to));
    std::vector<int> ranks;
    ranks.reserve(2 * replicas.size() * count);
    for (const int replica : replicas) {
      for (int lane = 0; lane < count; ++lane) {
        for (const int stage : {from, to}) {
          const int degree = plan_.tensor_of(stage);
          ranks.push_back(mesh_.rank_at({stage, replica, degree == count ? lane : lane * degree / count}));
        }
      }
    }
    return ranks;
  }

  std::vector<std::vector<int>> replica_classes() const {
    const bool combines = profile_.cores.empty() || plan_.replicas() > most_replicas_simulated_apart;
    std::vector<std::vector<int>> replica_classes;
    std::map<uint64_t, size_t> numbers;
    for (int replica = 0; replica < plan_.replicas(); ++replica) {
      const auto [number, is_new] =
          numbers.try_emplace(combines ? signature(replica) : replica, replica_classes.size());
      if (is_new) {
        replica_classes.emplace_back();
      }
      replica_classes[number->second].push_back(replica);
    }
    return replica_classes;
  }

 private:
  // Equal for replicas that have the same devices, networks and zones, and leave a node between the same
  // stages.
  uint64_t signature(int replica) const {
    RandomKey key;
    int node_before = -1;
    for (int stage = 0; stage < plan_.pipeline; ++stage) {
      const int degree = plan_.tensor_of(stage);
      const int first = profile_.ranks[mesh_.rank_at({stage, replica, 0})].node;
      const int last = profile_.ranks[mesh_.rank_at({stage, replica, degree - 1})].node;
      int64_t devices = 0;
      for (int tensor = 0; tensor < degree; ++tensor) {
        devices |=
            int64_t{1} << (profile_.ranks[mesh_.rank_at({stage, replica, tensor})].device % device_bits);
      }
      key = key.with(4 * devices + (first == last ? 2 : 0) + (last == node_before ? 1 : 0))
                .with(std::bit_cast<int64_t>(profile_.nodes[first].network.bytes_per_second));
      if (profile_.zone_count() > 1) {
        key = key.with(profile_.nodes[first].zone * profile_.zone_count() + profile_.nodes[last].zone);
      }
      node_before = first;
    }
    return key.bits();
  }

  const Profile& profile_;
  const parallel::Plan& plan_;
  parallel::Mesh mesh_;
};

TensorGroup tensor_group_of(const Profile& profile, const std::vector<int>& ranks, int degree,
                            TensorGroup tensor_group) {
  tensor_group.links = ring_links(profile, ranks, degree);
  add_devices(tensor_group, profile, ranks);
  tensor_group.smallest_device = std::ranges::min(tensor_group.devices, {}, [&](int device) {
    return profile.devices[device].memory_bytes - profile.devices[device].process_bytes;
  });
  return tensor_group;
}

bool are_alike(const TensorGroup& a, const TensorGroup& b) {
  const auto have_same = [&](GroupLinks TensorGroup::* links) {
    const auto key = [&](const GroupLinks& each) {
      return std::tuple(each.size, each.latency, each.seconds_per_byte, each.leaves_node);
    };
    return key(a.*links) == key(b.*links);
  };
  return a.devices == b.devices && have_same(&TensorGroup::links) && have_same(&TensorGroup::context_links) &&
         have_same(&TensorGroup::expert_links);
}

// Renumbers the resources, so that those loaded alike become one, and those that cannot run short vanish.
int merge_resources(const std::vector<Load*>& loads) {
  std::vector<Load> users;  // By resource. Here a demand names its load instead.
  for (int user = 0; user < std::ssize(loads); ++user) {
    for (const auto& [resource, share] : std::exchange(*loads[user], {})) {
      if (resource >= std::ssize(users)) {
        users.resize(resource + 1);
      }
      users[resource].push_back({user, share});
    }
  }
  std::erase_if(users, [](const Load& demands) {
    return std::transform_reduce(demands.begin(), demands.end(), 0.0, std::plus<>(),
                                 [](const Demand& demand) { return demand.share; }) <= full_capacity;
  });
  std::ranges::sort(users);
  users.erase(std::ranges::unique(users).begin(), users.end());
  for (int resource = 0; resource < std::ssize(users); ++resource) {
    for (const auto& [user, share] : users[resource]) {
      loads[user]->push_back({resource, share});
    }
  }
  return static_cast<int>(users.size());
}

// A block's collectives between replicas, and what the busiest rank's experts take beyond an even load.
double all_to_all_seconds(const Workload& workload, const Profile& profile, const TensorGroup& tensor_group,
                          const std::vector<Collective>& collectives, double expert_seconds) {
  const int degree = tensor_group.expert_links.size;
  const double imbalance = degree > 1 ? workload.expert_imbalance(degree) : 1;
  double seconds = (imbalance - 1) * expert_seconds;
  for (Collective collective : collectives) {
    if (collective.axis == parallel::Axis::expert) {
      collective.bytes = std::llround(imbalance * static_cast<double>(collective.bytes));
    }
    if (collective.axis != parallel::Axis::tensor) {
      seconds += tensor_group.links_along(collective.axis).seconds(profile, collective);
    }
  }
  return seconds;
}

bool is_over_tensor_group(const Collective& collective) { return collective.axis == parallel::Axis::tensor; }

BlockSeconds whole_block_seconds(const Workload& workload, const Profile& profile,
                                 const TensorGroup& tensor_group, int kind, int64_t samples) {
  BlockSeconds seconds;
  if (samples == 0) {
    return seconds;
  }
  const BlockDescription& block = workload.describe(tensor_group.shape(samples))[kind];
  // Blocks are measured whole, so this many samples have as many tokens.
  const int64_t measured_samples = ceil_div(samples, tensor_group.context_links.size);
  for (const int device : tensor_group.devices) {
    const PassSeconds own = profile.devices[device].block_seconds(
        workload.spec(), workload.example_of(kind), {measured_samples, {0, tensor_group.links.size}}, block);
    seconds.compute = {std::max(seconds.compute.forward, own.forward),
                       std::max(seconds.compute.backward, own.backward),
                       std::max(seconds.compute.weights, own.weights)};
  }
  const double expert_share = block.expert_flops > 0 ? block.expert_flops / block.flops : 0;
  seconds.all_to_all.forward = all_to_all_seconds(workload, profile, tensor_group, block.forward_collectives,
                                                  expert_share * seconds.compute.forward);
  for (const Collective& collective : block.forward_collectives | std::views::filter(is_over_tensor_group)) {
    seconds.tensor.forward += tensor_group.links.seconds(profile, collective);
  }
  if (!workload.has_backward(kind)) {
    seconds.compute = {.forward = seconds.compute.forward};
    return seconds;
  }
  seconds.all_to_all.backward = all_to_all_seconds(
      workload, profile, tensor_group, block.backward_collectives, expert_share * seconds.compute.backward);
  double latency = 0;
  for (const Collective& collective : block.backward_collectives | std::views::filter(is_over_tensor_group)) {
    seconds.tensor.backward += tensor_group.links.seconds(profile, collective);
    latency += tensor_group.links.seconds(profile, {collective.kind, 0});
  }
  if (!tensor_group.links.uses_cores && block.hiding_flops > 0) {
    // A layer computes its weight's gradient while its input's is summed.
    const double hidden = overlap_efficiency * seconds.compute.forward * block.hiding_flops / block.flops;
    seconds.tensor.weights = std::min(hidden, seconds.tensor.backward - latency);
    // Likewise, it computes its input's gradient while the positions of that input are gathered again.
    const double gathering = tensor_group.activation_memory.sequence_parallel ? hidden : 0;
    seconds.tensor.backward = std::max(latency, seconds.tensor.backward - hidden - gathering);
  }
  return seconds;
}

}  // namespace

const GroupLinks& TensorGroup::links_along(parallel::Axis axis) const {
  if (axis == parallel::Axis::tensor) {
    return links;
  }
  return axis == parallel::Axis::context ? context_links : expert_links;
}

std::vector<BlockSeconds> block_seconds(const Workload& workload, const Profile& profile,
                                        const TensorGroup& tensor_group, double samples) {
  const auto fewer = static_cast<int64_t>(samples);
  const double part = samples - static_cast<double>(fewer);
  const auto mix = [&](const PassSeconds& a, const PassSeconds& b) {
    return PassSeconds{std::lerp(a.forward, b.forward, part), std::lerp(a.backward, b.backward, part),
                       std::lerp(a.weights, b.weights, part)};
  };
  std::vector<BlockSeconds> kinds(workload.kind_count());
  for (int kind = 0; kind < workload.kind_count(); ++kind) {
    kinds[kind] = whole_block_seconds(workload, profile, tensor_group, kind, fewer);
    if (part == 0) {
      continue;
    }
    const BlockSeconds more = whole_block_seconds(workload, profile, tensor_group, kind, fewer + 1);
    kinds[kind] = {mix(kinds[kind].compute, more.compute), mix(kinds[kind].tensor, more.tensor),
                   mix(kinds[kind].all_to_all, more.all_to_all)};
  }
  return kinds;
}

double model_seconds(const Workload& workload, const Profile& profile, const TensorGroup& tensor_group,
                     int64_t samples) {
  const auto kinds = block_seconds(workload, profile, tensor_group, static_cast<double>(samples));
  return workload.sum({0, workload.spec().block_count()},
                      [&](int kind) { return kinds[kind].forward() + kinds[kind].backward(); });
}

PlanTopology::PlanTopology(const Profile& profile, const parallel::Plan& plan) {
  const RankGrid grid(profile, plan);
  const int last = plan.pipeline - 1;
  replica_classes = grid.replica_classes();
  std::vector<TensorGroup> shared(plan.pipeline);
  for (int stage = 0; stage <= last; ++stage) {
    shared[stage] = grid.shared_by(stage);
  }
  for (const std::vector<int>& replicas : replica_classes) {
    for (int stage = 0; stage <= last; ++stage) {
      const std::vector<int> ranks = grid.on_stage(replicas, stage);
      TensorGroup tensor_group = tensor_group_of(profile, ranks, plan.tensor_of(stage), shared[stage]);
      const auto known = std::ranges::find_if(
          tensor_groups, [&](const TensorGroup& s) { return are_alike(s, tensor_group); });
      StageSlot& slot =
          slots.emplace_back(StageSlot{.tensor_group = static_cast<int>(known - tensor_groups.begin()),
                                       .cores = compute_load(profile, ranks),
                                       .tensor_crossings = tensor_group.links.crossings});
      if (known == tensor_groups.end()) {
        tensor_groups.push_back(std::move(tensor_group));
      }
      const auto links_to = [&](int other) {
        return p2p_links(profile, grid.lanes(replicas, stage, other % plan.pipeline));
      };
      if (stage < last || plan.rounds() > 1) {
        slot.forward = links_to(stage + 1);
      }
      if (stage > 0 || plan.rounds() > 1) {
        slot.backward = links_to(stage + last);
      }
    }
  }
  for (int stage = 0; stage <= last; ++stage) {
    const auto links_along = [&](parallel::Axis axis) {
      return ring_links(profile, grid.mesh().all_groups(axis, stage), grid.mesh().degree(axis, stage));
    };
    shard_groups.push_back(links_along(parallel::Axis::shard));
    if (plan.replicate_degree() > 1) {
      replicate_groups.push_back(links_along(parallel::Axis::replicate));
    }
    if (plan.expert > 1) {
      expert_shard_groups.push_back(links_along(parallel::Axis::expert_shard));
      expert_replicate_groups.push_back(links_along(parallel::Axis::expert_replicate));
    }
  }
  std::vector<int> replicas(plan.replicas());
  std::iota(replicas.begin(), replicas.end(), 0);
  if (last > 0) {
    tied_weights = ring_links(profile, grid.lanes(replicas, 0, last), 2);
  }
  tied_weights.load.clear();

  std::vector<Load*> loads;
  for (StageSlot& slot : slots) {
    loads.insert(loads.end(), {&slot.cores, &slot.forward.load, &slot.backward.load});
  }
  for (auto* by_stage : {&shard_groups, &replicate_groups, &expert_shard_groups, &expert_replicate_groups}) {
    for (GroupLinks& links : *by_stage) {
      loads.push_back(&links.load);
    }
  }
  resources = merge_resources(loads);

  const std::vector<int> working = plan.working_ranks();
  sync_seconds = ring_links(profile, working, plan.ranks()).seconds(profile, {CollectiveKind::all_gather, 0});
  std::vector<bool> is_counted(profile.nodes.size());
  for (const int rank : working) {
    if (is_counted[profile.ranks[rank].node]) {
      continue;
    }
    is_counted[profile.ranks[rank].node] = true;
    price_per_hour += profile.node_of(rank).price_per_hour;
    ++nodes;
    spans_zones |= profile.node_of(rank).zone != profile.node_of(working.front()).zone;
  }
}

double PlanTopology::p2p_seconds(const Profile& profile, int replica_class, int stage, bool backward,
                                 int64_t bytes, int64_t joined_bytes) const {
  const GroupLinks& links =
      backward ? slot(replica_class, stage).backward : slot(replica_class, stage).forward;
  if (bytes == 0 || links.size == 1) {
    return 0;
  }
  const auto stages = static_cast<int>(shard_groups.size());
  const TensorGroup& receivers = tensor_group(replica_class, (stage + (backward ? stages - 1 : 1)) % stages);
  const int lanes = std::min(tensor_group(replica_class, stage).links.size, receivers.links.size);
  const int context = receivers.context_links.size;
  const double sending = links.seconds(profile, {CollectiveKind::exchange, bytes / lanes / context});
  if (joined_bytes == 0) {
    return sending;
  }
  return sending + receivers.links.seconds(profile, {CollectiveKind::all_gather, joined_bytes / context});
}

const GroupLinks& PlanTopology::links_for(const parallel::Layout& layout, const parallel::Action& action,
                                          int stage) const {
  if (action.op == parallel::Op::reduce_tied_gradients) {
    return tied_weights;
  }
  switch (parallel::bucket_axis(layout, action)) {
    case parallel::Axis::replicate:
      return replicate_groups[stage];
    case parallel::Axis::expert_shard:
      return expert_shard_groups[stage];
    case parallel::Axis::expert_replicate:
      return expert_replicate_groups[stage];
    default:
      return shard_groups[stage];
  }
}

Collective largest_bucket_collective(const parallel::Layout& layout, int stage,
                                     const parallel::Action& action) {
  if (action.op == parallel::Op::reduce_tied_gradients) {
    stage = std::ranges::max(layout.stages_of(action.bucket), {},
                             [&](int each) { return layout.size_of(each, action.bucket); });
  }
  return parallel::bucket_collective(layout, stage, action);
}

int64_t PlanTopology::share_of(int replica_class, const parallel::Plan& plan, int64_t batch) const {
  if (plan.expert > 1) {
    return plan.largest_share(batch);
  }
  if (plan.replica_batches.empty()) {
    return plan.samples_of(replica_classes[replica_class].front() / plan.context, batch).size();
  }
  int64_t most = 0;
  for (const int replica : replica_classes[replica_class]) {
    most = std::max(most, plan.replica_batches[replica / plan.context]);
  }
  return most;
}

}  // namespace braid::planner
