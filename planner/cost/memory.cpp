#include "planner/cost/memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <set>

#include "parallel/plan/balance.h"
#include "parallel/plan/stage_transfers.h"
#include "support/units.h"

namespace braid::planner {
namespace {

// Kernels' working memory, and the gaps that the allocator leaves, which come to about 2% of the tensors.
constexpr int64_t fixed_slack_bytes = 4 * mebibyte;
constexpr int64_t slack_divisor = 50;

int64_t held_frozen_elements(const parallel::Layout& layout, int stage) {
  int64_t elements = 0;
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    if (layout.spec().buckets[bucket].is_frozen) {
      elements += layout.held_size_of(stage, bucket);
    }
  }
  return elements;
}

RankWeights weights_on(const parallel::Layout& layout, int stage) {
  RankWeights weights;
  for (int bucket = 0; bucket < layout.spec().bucket_count(); ++bucket) {
    weights.add(layout.spec().buckets[bucket], layout.size_of(stage, bucket));
  }
  return weights;
}

// Follows the first rank of a tensor group, which has the largest shards, with `share` samples in a step.
class MemorySimulation {
 public:
  MemorySimulation(const Workload& workload, const parallel::Layout& layout, int stage, int64_t share)
      : workload_(workload),
        layout_(layout),
        stage_(stage),
        zero_(layout.plan().effective_zero()),
        samples_(layout.plan().largest_micro_batch(workload.batch(), share)),
        blocks_(workload.describe(layout.plan().block_shape(stage, samples_))),
        now_(persistent_memory(workload, layout.plan(), weights_on(layout, stage), share)) {}

  MemoryUse peak_of(const parallel::StageProgram& program) && {
    for (const parallel::Action& action : program.actions) {
      if (parallel::runs_block(action.op)) {
        run_block(action);
      } else if (action.op == parallel::Op::weight_gradient) {
        note_peak(0);
        now_.activations -= blocks_[workload_.kind_of(action.block)].deferred_bytes;
      } else {
        manage(action);
      }
    }
    peak_.buffers += allocator_slack(peak_.tensors());
    return peak_;
  }

 private:
  void run_block(const parallel::Action& action) {
    const BlockDescription& block = blocks_[workload_.kind_of(action.block)];
    if (action.op == parallel::Op::recompute) {
      now_.activations -= block.input_bytes;
    }
    if (action.op != parallel::Op::backward) {
      now_.activations += block.saved_bytes;
    }
    note_peak(block.scratch_bytes + (action.defers_weight_gradients
                                         ? std::max<int64_t>(0, block.deferred_bytes - block.saved_bytes)
                                         : 0));
    if (action.op == parallel::Op::forward_no_save) {
      now_.activations += block.input_bytes - block.saved_bytes;
    }
    if (action.op == parallel::Op::backward) {
      now_.activations -= block.saved_bytes;
    }
    if (action.defers_weight_gradients) {
      now_.activations += block.deferred_bytes;
    }
  }

  void note_peak(int64_t scratch_bytes) {
    MemoryUse during = now_;
    during.activations += scratch_bytes;
    if (during.total() > peak_.total()) {
      peak_ = during;
    }
  }

  void manage(const parallel::Action& action) {
    const int64_t size = action.bucket >= 0 ? layout_.size_of(stage_, action.bucket) : 0;
    if (zero_ == 3 && action.op == parallel::Op::gather) {
      now_.weights += size * workload_.working_bytes();
    }
    if (action.op == parallel::Op::release) {
      now_.weights -= size * workload_.working_bytes();
    }
    if (zero_ >= 2 && action.op == parallel::Op::allocate_gradient) {
      now_.gradients += size * workload_.master_bytes();
    }
    if (action.op == parallel::Op::accumulate_gradient) {
      now_.gradients -= size * workload_.master_bytes();
    }
    if (parallel::starts_transfer(action.op)) {
      int64_t bytes = 0;
      for (const parallel::PipelineTransfer& p2p : action.p2p_transfers) {
        const int64_t joined = workload_.joined_bytes(p2p.cut, layout_.plan().activation_memory());
        bytes += workload_.at_capacity(
                     joined + (workload_.live_bytes(p2p.cut) - joined) / layout_.plan().tensor_of(stage_),
                     samples_) /
                 layout_.plan().context;
      }
      if (action.op == parallel::Op::reduce_tied_gradients &&
          !parallel::has_one_tensor_degree(layout_, action.bucket)) {
        const int64_t other_stages = std::ssize(layout_.stages_of(action.bucket)) - 1;
        bytes = other_stages * layout_.held_size_of(stage_, action.bucket) * workload_.master_bytes();
      }
      in_flight_.emplace_back(action.transfer, bytes);
      now_.buffers += bytes;
      if (action.op == parallel::Op::reduce_tied_gradients) {
        note_peak(0);
      }
    }
    // Transfers end in order, so awaiting one also frees the buffers of all before it.
    while (action.op == parallel::Op::await &&
           std::ranges::count(in_flight_, action.transfer, &InFlight::first) > 0) {
      now_.buffers -= in_flight_.front().second;
      in_flight_.pop_front();
    }
  }

  using InFlight = std::pair<int, int64_t>;  // A transfer, and the bytes that it holds.

  const Workload& workload_;
  const parallel::Layout& layout_;
  int stage_;
  int zero_;
  int64_t samples_;
  const std::vector<BlockDescription>& blocks_;
  std::deque<InFlight> in_flight_;
  MemoryUse now_;
  MemoryUse peak_;
};

int resident_slots(const Workload& workload, const parallel::Plan& plan) {
  return plan.offload ? 1 : 1 + workload.moments();
}

}  // namespace

int64_t allocator_slack(int64_t tensor_bytes) { return fixed_slack_bytes + tensor_bytes / slack_divisor; }

std::string to_string(const MemoryUse& use) {
  return fmt::format(
      "weights {}, gradients {}, optimizer {}, activations {}, buffers {}, process {}{}",
      format_bytes(use.weights), format_bytes(use.gradients), format_bytes(use.optimizer),
      format_bytes(use.activations), format_bytes(use.buffers), format_bytes(use.process),
      use.offloaded > 0 ? fmt::format("; and {} on the host", format_bytes(use.offloaded)) : "");
}

MemoryUse persistent_memory(const Workload& workload, const parallel::Plan& plan, RankWeights weights,
                            int64_t share) {
  const int zero = plan.effective_zero();
  const int64_t elements = weights.total().trained;
  const WeightCount sharded = weights.sharded(plan);
  const int64_t frozen = zero == 3 ? sharded.frozen : weights.total().frozen;
  const int64_t held = sharded.trained;
  const int64_t master = workload.master_bytes();
  // Working weights of the master's own type are the same memory as the master.
  const int64_t working = zero == 3 ? 0 : workload.working_bytes() == master ? elements - held : elements;
  const int64_t resident = plan.offload ? std::min(held, parallel::offload_run) : held;
  return {.weights = held * master + (working + frozen) * workload.working_bytes(),
          .gradients = (zero < 2 ? elements : held) * master,
          .optimizer = resident * master * workload.moments(),
          .buffers = batches_in_memory * share * workload.spec().sample_bytes,
          .offloaded = plan.offload ? held * master * workload.moments() : 0};
}

int64_t least_persistent_bytes(const Workload& workload, const parallel::PlanConstraints& constraints,
                               const parallel::Plan& degrees, int tensor) {
  const parallel::Plan plan{.data = degrees.replicas(),
                            .zero = constraints.zero.value_or(parallel::highest_zero_stage),
                            .offload = constraints.offload.value_or(false),
                            .expert = degrees.replicas()};
  const auto [dense, experts] = workload.elements({0, workload.spec().block_count()}, tensor);
  const RankWeights weights{.dense = dense / degrees.pipeline,
                            .experts = experts / degrees.pipeline / plan.expert};
  return persistent_memory(workload, plan, weights, 0).total();
}

std::vector<MemoryUse> step_memory(const Workload& workload, const Profile& profile,
                                   const PlanTopology& topology, const parallel::Layout& layout) {
  const parallel::Plan& plan = layout.plan();
  const parallel::Program program =
      parallel::compile(layout, parallel::micro_batches_to_peak(workload.spec(), plan, workload.batch()),
                        parallel::Purpose::train);
  std::map<std::pair<int, int64_t>, MemoryUse> simulated;
  std::vector<MemoryUse> slots;
  for (int replica_class = 0; replica_class < topology.replica_class_count(); ++replica_class) {
    const int64_t share = topology.share_of(replica_class, plan, workload.batch());
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      const auto [entry, is_new] = simulated.try_emplace({stage, share});
      if (is_new) {
        entry->second = MemorySimulation(workload, layout, stage, share).peak_of(program.stages[stage]);
      }
      const DeviceProfile& device =
          profile.devices[topology.tensor_group(replica_class, stage).smallest_device];
      MemoryUse& use = slots.emplace_back(entry->second);
      use.process = device.process_bytes;
      use.limit = device.memory_bytes;
      use.host_limit = std::max<int64_t>(1, device.spare_host_bytes.value_or(INT64_MAX));
    }
  }
  return slots;
}

int64_t state_bytes(const Workload& workload, const parallel::Layout& layout, int stage) {
  return layout.held_elements(stage) * resident_slots(workload, layout.plan()) * workload.master_bytes() +
         held_frozen_elements(layout, stage) * workload.working_bytes();
}

MemoryUse switch_memory(const Workload& workload, const Profile& profile, const parallel::Plan& from,
                        const parallel::Plan& to) {
  MemoryUse fullest{.limit = profile.device_of(0).memory_bytes};
  if (parallel::same_layout(workload.spec(), from, to)) {
    return fullest;
  }
  const parallel::Layout source(workload.spec(), from);
  const parallel::Layout target(workload.spec(), to);
  const auto held = [](const parallel::Layout& layout, int stage, int bucket) {
    return layout.held_size_of(stage, bucket) * element_bytes(layout.spec().state_precision(bucket));
  };
  std::set<std::array<int, 3>> seen;
  for (int rank = 0; rank < profile.rank_count(); ++rank) {
    const int old_stage = source.mesh().place_of(rank).stage;
    const int new_stage = target.mesh().place_of(rank).stage;
    if (!seen.insert({old_stage, new_stage, profile.ranks[rank].device}).second) {
      continue;
    }
    int64_t bytes = state_bytes(workload, source, old_stage);
    int64_t peak = 0;
    for (int bucket = 0; bucket < workload.spec().bucket_count(); ++bucket) {
      const int64_t before = held(source, old_stage, bucket);
      const int64_t after = held(target, new_stage, bucket);
      const int slots = workload.spec().buckets[bucket].is_frozen ? 1 : 1 + workload.moments();
      // One field at a time exists in both layouts, with packed copies of what leaves and what arrives.
      for (int slot = 0; slot < slots; ++slot) {
        if (slot >= resident_slots(workload, from)) {
          bytes += before;
        }
        peak = std::max(peak, bytes + after + (before + after));
        bytes += (slot < resident_slots(workload, to) ? after : 0) - before;
      }
    }
    const MemoryUse use{.buffers = peak + allocator_slack(peak),
                        .process = profile.device_of(rank).process_bytes,
                        .limit = profile.device_of(rank).memory_bytes};
    if (use.fullness() > fullest.fullness()) {
      fullest = use;
    }
  }
  return fullest;
}

}  // namespace braid::planner
