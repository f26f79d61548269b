#include "planner/cost/topology.h"

#include <algorithm>
#include <cmath>
#include <numeric>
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

// Lists a plan's ranks in the order of each kind of group.
class RankGrid {
 public:
  RankGrid(const Profile& profile, const parallel::Plan& plan)
      : profile_(profile), plan_(plan), mesh_(plan) {}

  const parallel::Mesh& mesh() const { return mesh_; }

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
    const bool combines = profile_.cores.empty() || plan_.data > most_replicas_simulated_apart;
    std::vector<std::vector<int>> replica_classes;
    std::map<uint64_t, size_t> numbers;
    for (int replica = 0; replica < plan_.data; ++replica) {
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
                .with(static_cast<int64_t>(profile_.nodes[first].network.bytes_per_second));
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

TensorGroup tensor_group_of(const Profile& profile, const std::vector<int>& ranks, const parallel::Plan& plan,
                            int stage) {
  TensorGroup tensor_group{.links = ring_links(profile, ranks, plan.tensor_of(stage)),
                           .activation_memory = plan.activation_memory(stage)};
  for (const int rank : ranks) {
    const int device = profile.ranks[rank].device;
    if (std::ranges::count(tensor_group.devices, device) == 0) {
      tensor_group.devices.push_back(device);
    }
  }
  tensor_group.smallest_device = std::ranges::min(tensor_group.devices, {}, [&](int device) {
    return profile.devices[device].memory_bytes - profile.devices[device].process_bytes;
  });
  return tensor_group;
}

bool are_alike(const TensorGroup& a, const TensorGroup& b) {
  return a.devices == b.devices && a.links.size == b.links.size && a.links.latency == b.links.latency &&
         a.links.seconds_per_byte == b.links.seconds_per_byte && a.links.leaves_node == b.links.leaves_node;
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

BlockSeconds whole_block_seconds(const Workload& workload, const Profile& profile,
                                 const TensorGroup& tensor_group, int kind, int64_t samples) {
  BlockSeconds seconds;
  if (samples == 0) {
    return seconds;
  }
  const BlockDescription& block =
      workload.describe(samples, tensor_group.links.size, tensor_group.activation_memory)[kind];
  for (const int device : tensor_group.devices) {
    const PassSeconds own = profile.devices[device].block_seconds(
        workload.spec(), workload.example_of(kind), {samples, {0, tensor_group.links.size}}, block);
    seconds.compute = {std::max(seconds.compute.forward, own.forward),
                       std::max(seconds.compute.backward, own.backward),
                       std::max(seconds.compute.weights, own.weights)};
  }
  for (const Collective& collective : block.forward_collectives) {
    seconds.tensor.forward += tensor_group.links.seconds(profile, collective);
  }
  if (!workload.has_backward(kind)) {
    seconds.compute = {.forward = seconds.compute.forward};
    return seconds;
  }
  double latency = 0;
  for (const Collective& collective : block.backward_collectives) {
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
    kinds[kind] = {mix(kinds[kind].compute, more.compute), mix(kinds[kind].tensor, more.tensor)};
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
  for (const std::vector<int>& replicas : replica_classes) {
    for (int stage = 0; stage <= last; ++stage) {
      const std::vector<int> ranks = grid.on_stage(replicas, stage);
      TensorGroup tensor_group = tensor_group_of(profile, ranks, plan, stage);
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
  }
  std::vector<int> replicas(plan.data);
  std::iota(replicas.begin(), replicas.end(), 0);
  if (last > 0) {
    tied_weights = ring_links(profile, grid.lanes(replicas, 0, last), 2);
  }
  tied_weights.load.clear();

  std::vector<Load*> loads;
  for (StageSlot& slot : slots) {
    loads.insert(loads.end(), {&slot.cores, &slot.forward.load, &slot.backward.load});
  }
  for (GroupLinks& links : shard_groups) {
    loads.push_back(&links.load);
  }
  for (GroupLinks& links : replicate_groups) {
    loads.push_back(&links.load);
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
  const double sending = links.seconds(profile, {CollectiveKind::exchange, bytes / lanes});
  if (joined_bytes == 0) {
    return sending;
  }
  return sending + receivers.links.seconds(profile, {CollectiveKind::all_gather, joined_bytes});
}

const GroupLinks& PlanTopology::links_for(parallel::Op op, int stage) const {
  if (op == parallel::Op::reduce_tied_gradients) {
    return tied_weights;
  }
  return (parallel::bucket_axis(op) == parallel::Axis::replicate ? replicate_groups : shard_groups)[stage];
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
  if (plan.replica_batches.empty()) {
    return plan.samples_of(replica_classes[replica_class].front(), batch).size();
  }
  int64_t most = 0;
  for (const int replica : replica_classes[replica_class]) {
    most = std::max(most, plan.replica_batches[replica]);
  }
  return most;
}

}  // namespace braid::planner
