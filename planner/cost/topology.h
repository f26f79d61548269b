// Maps a plan's ranks and groups onto devices and links.
#pragma once

#include "parallel/plan/program.h"
#include "planner/cost/links.h"
#include "planner/cost/workload.h"

namespace braid::planner {

/// All ranks synchronize on the gradient's norm before the update, and again after it.
inline constexpr int syncs_per_step = 2;

/// What a tensor group computes with. Its slowest device sets its speed. Under context or expert parallelism
/// the replicas wait for each other in every layer, so it then has the devices of the whole stage.
struct TensorGroup {
  std::vector<int> devices;
  int smallest_device = 0;  ///< The one with the least memory for tensors.
  GroupLinks links;
  ActivationMemoryOptions activation_memory;
  GroupLinks context_links;
  GroupLinks expert_links;
  int spare_replicas = 0;

  const GroupLinks& links_along(parallel::Axis axis) const;
  BlockShape shape(int64_t samples) const {
    return {.samples = samples,
            .tensor = {0, links.size},
            .activation_memory = activation_memory,
            .context = {0, context_links.size},
            .expert = {0, expert_links.size},
            .spare_replicas = spare_replicas};
  }
};

/// One block for one micro-batch on a tensor group.
struct BlockSeconds {
  PassSeconds compute;
  /// Waiting for the tensor group's collectives. Here `weights` is what those gradients hide.
  PassSeconds tensor;
  PassSeconds all_to_all;  ///< Waiting for those between replicas, and for the busiest rank's experts.

  double forward() const { return compute.forward + tensor.forward + all_to_all.forward; }
  double backward() const { return compute.backward + tensor.backward + all_to_all.backward; }
  double backward_without_weights() const { return backward() - compute.weights + tensor.weights; }
};

/// By kind of block. A number of samples that is not whole stands for a mix of the sizes on either side.
std::vector<BlockSeconds> block_seconds(const Workload& workload, const Profile& profile,
                                        const TensorGroup& tensor_group, double samples);

/// All the model's blocks, forward and backward.
double model_seconds(const Workload& workload, const Profile& profile, const TensorGroup& tensor_group,
                     int64_t samples);

/// How a plan's degrees and placement lie on the machines.
///
/// Data-parallel replicas on the same kinds of device and link behave alike, and form a *replica class*. So
/// the planner simulates one *stage slot* for each class and stage, however many ranks there are.
struct PlanTopology {
  struct StageSlot {
    int tensor_group = 0;
    Load cores;
    GroupLinks
        forward;  ///< To the next stage, which after the last is the first if the plan has several rounds.
    GroupLinks backward;  ///< To the one before.
    ZoneTraffic tensor_crossings;
  };

  PlanTopology(const Profile& profile, const parallel::Plan& plan);

  int replica_class_count() const { return static_cast<int>(replica_classes.size()); }
  const StageSlot& slot(int replica_class, int stage) const {
    return slots[replica_class * shard_groups.size() + stage];
  }
  const TensorGroup& tensor_group(int replica_class, int stage) const {
    return tensor_groups[slot(replica_class, stage).tensor_group];
  }
  /// For a stage to send `bytes` forward or backward, and for the tensor group that receives them to
  /// all-gather `joined_bytes`.
  double p2p_seconds(const Profile& profile, int replica_class, int stage, bool backward, int64_t bytes,
                     int64_t joined_bytes) const;
  /// Those of a stage's gather or reduction.
  const GroupLinks& links_for(const parallel::Layout& layout, const parallel::Action& action,
                              int stage) const;
  /// The samples of the class's busiest replica, or of any if they share experts, as all may be sent its
  /// tokens.
  int64_t share_of(int replica_class, const parallel::Plan& plan, int64_t batch) const;

  std::vector<std::vector<int>> replica_classes;  ///< Each one's replicas.
  std::vector<TensorGroup> tensor_groups;
  std::vector<StageSlot> slots;
  std::vector<GroupLinks> shard_groups;         ///< By stage.
  std::vector<GroupLinks> replicate_groups;     ///< By stage, if there are several shard groups.
  std::vector<GroupLinks> expert_shard_groups;  ///< The same two for experts, if replicas divide them.
  std::vector<GroupLinks> expert_replicate_groups;
  GroupLinks tied_weights;  ///< From the first stage to the last, which share any tied weight.
  double sync_seconds = 0;  ///< For all ranks to share a few numbers.
  int resources = 0;        ///< Those that can run short, counting once any that are loaded alike.
  int nodes = 0;
  bool spans_zones = false;
  double price_per_hour = 0;  ///< Of every node that has a working rank.
};

/// As `parallel::bucket_collective`. A tied weight's is that of the stage whose ranks hold the most of it.
Collective largest_bucket_collective(const parallel::Layout& layout, int stage,
                                     const parallel::Action& action);

}  // namespace braid::planner
