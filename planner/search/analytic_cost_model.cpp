#include "planner/search/analytic_cost_model.h"

#include <algorithm>
#include <limits>

#include "planner/search/cuts.h"

namespace braid::planner {
namespace {

// The zero-bubble schedule leaves at least this part of 1F1B's pipeline bubble.
constexpr double zero_bubble_fraction = 1.0 / 3;

// The backward pass takes about two thirds of a micro-batch's time.
constexpr double backward_thirds = 2;

// Stages that are equally fast keep about half of the pipeline's micro-batches in flight. This errs low.
constexpr double in_flight_fraction = 0.45;

// Keeps the speed of a stage finite if its blocks take no time.
constexpr double least_stage_seconds = 1e-30;

}  // namespace

AnalyticCostModel::AnalyticCostModel(const Workload& workload, const Profile& profile,
                                     const PlanTopology& topology,
                                     const parallel::PlanConstraints& constraints, parallel::Plan plan,
                                     int64_t reserve)
    : workload_(workload),
      profile_(profile),
      topology_(topology),
      constraints_(constraints),
      plan_(std::move(plan)),
      reserve_(reserve),
      micro_batches_(plan_.micro_batch_count(workload.batch())) {
  for (int index = 0; index < topology.replica_class_count(); ++index) {
    const int64_t share = topology.share_of(index, plan_, workload.batch());
    const int64_t largest = split(share, {0, micro_batches_}, plan_.sample_group).size();
    ReplicaClass& replica_class = replica_classes_.emplace_back(ReplicaClass{.share = share});
    replica_class.blocks.resize(topology.tensor_groups.size());
    replica_class.seconds.resize(topology.tensor_groups.size());
    for (int stage = 0; stage < plan_.pipeline; ++stage) {
      const int group = topology.slot(index, stage).tensor_group;
      if (replica_class.blocks[group] != nullptr) {
        continue;
      }
      replica_class.blocks[group] = &workload.describe(plan_.block_shape(stage, largest));
      replica_class.seconds[group] = block_seconds(workload, profile, topology.tensor_groups[group],
                                                   static_cast<double>(share) / micro_batches_);
    }
  }
}

std::pair<int64_t, int64_t> AnalyticCostModel::recompute_bounds(int stage, Range blocks) const {
  const Range layers = parallel::layers_among(blocks, workload_.spec().block_count());
  if (!constraints_.stage_recompute && !constraints_.recompute) {
    return {0, layers.size()};
  }
  const int64_t pinned = constraints_.stage_recompute
                             ? constraints_.stage_recompute->at(stage)
                             : parallel::recomputed_count(layers, constraints_.recompute.value_or(0));
  return {pinned, pinned};
}

// The peak comes in a backward pass, with all the stage's other micro-batches still in flight.
int64_t AnalyticCostModel::bytes(int replica_class, int stage, Range blocks, int64_t recomputed) const {
  const std::vector<BlockDescription>& kinds =
      *replica_classes_[replica_class].blocks[topology_.slot(replica_class, stage).tensor_group];
  const int tensor = plan_.tensor_of(stage);
  const int64_t first_layer = std::max<int64_t>(1, blocks.begin);
  const auto kept_before = [&](int64_t end) {
    return workload_.sum({blocks.begin, end}, [&](int kind) { return kinds[kind].saved_bytes; }) -
           workload_.sum(intersect(Range{first_layer, first_layer + recomputed}, {0, end}),
                         [&](int kind) { return kinds[kind].saved_bytes - kinds[kind].input_bytes; });
  };
  const int zero = plan_.effective_zero();
  const int64_t gathered_bytes = zero == 3 ? workload_.working_bytes() : 0;
  int64_t running = 0;
  for (const int64_t block : {blocks.begin, std::max(blocks.begin, blocks.end - 2), blocks.end - 1}) {
    const BlockDescription& own = kinds[workload_.kind_of(block)];
    const auto [trained, frozen] =
        zero >= 2 ? workload_.elements({block, block + 1}, tensor, plan_.expert).total() : WeightCount();
    const int64_t transient = trained * workload_.master_bytes() + (trained + frozen) * gathered_bytes;
    running = std::max(running, kept_before(block) + own.saved_bytes + own.scratch_bytes + transient);
  }
  int64_t waiting = (std::min(micro_batches_, plan_.pipeline - stage) - 1) * kept_before(blocks.end);
  if (const int rounds = plan_.rounds(); rounds > 1) {
    const int chunks = std::min(micro_batches_ * rounds, (rounds + 1) * plan_.pipeline - 2 * stage - 1);
    const int64_t layers_end = std::min<int64_t>(blocks.end, workload_.spec().block_count() - 1);
    waiting = std::max(0, chunks - rounds - 1) * kept_before(layers_end) / rounds;
  }
  const int64_t tensors =
      persistent_memory(workload_, plan_, workload_.elements(blocks, tensor, plan_.expert),
                        replica_classes_[replica_class].share)
          .total() +
      waiting + running;
  return tensors + allocator_slack(tensors) + reserve_;
}

double AnalyticCostModel::fullness(int stage, Range blocks, int64_t recomputed) const {
  double most = 0;
  int64_t tensors = 0;
  for (int replica_class = 0; replica_class < topology_.replica_class_count(); ++replica_class) {
    if (replica_class == 0 ||
        replica_classes_[replica_class].share != replica_classes_[replica_class - 1].share) {
      tensors = bytes(replica_class, stage, blocks, recomputed);
    }
    const DeviceProfile& device =
        profile_.devices[topology_.tensor_group(replica_class, stage).smallest_device];
    most = std::max(
        most, static_cast<double>(tensors + device.process_bytes) / static_cast<double>(device.memory_bytes));
  }
  return most;
}

std::optional<int64_t> AnalyticCostModel::least_recompute(int stage, Range blocks) const {
  auto [fails, fits] = recompute_bounds(stage, blocks);
  if (fullness(stage, blocks, fails) <= 1) {
    return fails;
  }
  if (fails == fits || fullness(stage, blocks, fits) > 1) {
    return std::nullopt;
  }
  while (fits - fails > 1) {
    const int64_t middle = (fits + fails) / 2;
    if (fullness(stage, blocks, middle) <= 1) {
      fits = middle;
    } else {
      fails = middle;
    }
  }
  return fits;
}

// For only a `part` of the blocks, if that is below 1.
AnalyticCostModel::StageSeconds AnalyticCostModel::stage_seconds(int replica_class, int stage, Range blocks,
                                                                 int64_t recomputed, double part) const {
  const PlanTopology::StageSlot& slot = topology_.slot(replica_class, stage);
  const std::vector<BlockSeconds>& kinds = replica_classes_[replica_class].seconds[slot.tensor_group];
  const auto forward_of = [&](int kind) { return kinds[kind].forward(); };
  const auto recompute_of = [&](int kind) { return workload_.has_backward(kind) ? forward_of(kind) : 0; };
  const int64_t first_layer = std::max<int64_t>(1, blocks.begin);
  const double forward = part * workload_.sum(blocks, forward_of);
  const double backward = part * (workload_.sum(blocks, [&](int kind) { return kinds[kind].backward(); }) +
                                  workload_.sum({first_layer, first_layer + recomputed}, recompute_of));

  const int zero = plan_.effective_zero();
  const RankWeights weights = workload_.elements(blocks, plan_.tensor_of(stage), plan_.expert);
  const double buckets = std::max(1.0, part * static_cast<double>(blocks.size()));
  double reduce = 0;
  double gather = 0;
  const auto add_transfers = [&](WeightCount count, const GroupLinks& links) {
    const auto all_buckets = [&](CollectiveKind kind, int64_t bytes) {
      const auto each = static_cast<int64_t>(part * static_cast<double>(bytes) / buckets);
      return each == 0 ? 0 : buckets * links.seconds(profile_, {kind, each});
    };
    reduce += all_buckets(zero > 0 ? CollectiveKind::reduce_scatter : CollectiveKind::all_reduce,
                          count.trained * workload_.master_bytes());
    if (zero > 0) {
      gather += all_buckets(CollectiveKind::all_gather,
                            (count.trained + (zero == 3 ? count.frozen : 0)) * workload_.working_bytes());
    }
  };
  add_transfers(plan_.expert > 1 ? weights.dense : weights.total(), topology_.shard_groups[stage]);
  if (plan_.expert > 1) {
    add_transfers(weights.experts, topology_.expert_shard_groups[stage]);
  }
  const double held = part * static_cast<double>(weights.sharded(plan_).trained);

  const DeviceProfile& device = profile_.devices[topology_.tensor_groups[slot.tensor_group].smallest_device];
  const auto exposed = [&](double transfer, double compute) {
    return std::max(device.rates.interference * transfer, transfer - compute);
  };
  StageSeconds times{.pass = forward + backward};
  if (zero == 3) {
    // The block at which a pass turns round keeps its weights.
    const double again = gather * (1 - 1 / buckets);
    const double going_back = workload_.sum(blocks, [&](int kind) {
      return workload_.has_backward(kind) ? 1.0 : 0.0;
    }) / static_cast<double>(blocks.size());
    times.pass += exposed(again, forward) + exposed(going_back * again + reduce, backward);
  } else {
    times.once = exposed(gather, forward);
    if (zero == 2) {
      times.pass += exposed(reduce, backward);
    } else {
      times.once += exposed(reduce, backward);
    }
  }
  if (plan_.replicate_degree() > 1) {
    const int64_t bytes = static_cast<int64_t>(held) * workload_.master_bytes();
    times.once += exposed(
        topology_.replicate_groups[stage].seconds(profile_, {CollectiveKind::all_reduce, bytes}), backward);
  }
  const int64_t cut = part < 1 ? blocks.end / 2 : blocks.end;
  const int64_t crossing = workload_.live_bytes(cut) * replica_classes_[replica_class].share / micro_batches_;
  const int64_t joined = workload_.joined_bytes(cut, plan_.activation_memory()) *
                         replica_classes_[replica_class].share / micro_batches_;
  times.p2p = topology_.p2p_seconds(profile_, replica_class, stage, false, crossing, joined);
  const double offloaded = plan_.offload ? static_cast<double>(workload_.offload_bytes()) : 0;
  times.update = held * device.slowdown *
                 (static_cast<double>(workload_.update_bytes()) / device.rates.update_bytes +
                  offloaded / device.rates.host_bytes);
  return times;
}

// A stage waits for the first micro-batch to reach it, runs them all, and sends the last one back. It may
// have only a limited number on their way to the last stage and back, which holds it up if those trips are
// long.
double AnalyticCostModel::step_seconds(const std::vector<StageSeconds>& stages) const {
  // The other schedules leave at least so much of each of 1F1B's waits.
  const double bubble_fraction =
      plan_.schedule == parallel::Schedule::zero_bubble ? zero_bubble_fraction : 1.0 / plan_.rounds();
  double trip = 0;
  for (const StageSeconds& stage : stages) {
    trip += stage.pass + 2 * stage.p2p;
  }
  double longest = 0;
  double fill = 0;
  double update = 0;
  for (int index = 0; index < plan_.pipeline; ++index) {
    const StageSeconds& stage = stages[index];
    const int64_t trips = ceil_div(micro_batches_, plan_.pipeline - index);
    const int64_t after_trips = (micro_batches_ - 1) % (plan_.pipeline - index);
    const double own = std::max(micro_batches_ * stage.pass,
                                static_cast<double>(trips) * (trip - fill) +
                                    static_cast<double>(after_trips) * stage.pass * backward_thirds / 3);
    longest = std::max(
        {longest, std::lerp(micro_batches_ * stage.pass, fill + own, bubble_fraction) + stages.front().once,
         micro_batches_ * stage.pass + stage.once});
    fill += stage.pass + 2 * stage.p2p;
    update = std::max(update, stage.update);
  }
  return longest + update + syncs_per_step * topology_.sync_seconds;
}

std::optional<double> AnalyticCostModel::ideal_seconds() const {
  const Range all{0, workload_.spec().block_count()};
  const int last = plan_.pipeline - 1;
  if (fullness(last, {all.end - 1, all.end}, 0) > 1) {
    return std::nullopt;
  }
  // Whatever the cuts, the stages hold all the weights between them, and each layer's activations at least
  // once. They are smallest at the highest tensor degree.
  BlockShape shape = plan_.block_shape(
      0, split(replica_classes_.front().share, {0, micro_batches_}, plan_.sample_group).size());
  shape.tensor.parts = plan_.tensor;
  shape.activation_memory = plan_.activation_memory();
  const std::vector<BlockDescription>& kinds = workload_.describe(shape);
  const Range layers = parallel::layers_among(all, workload_.spec().block_count());
  auto room = static_cast<double>(
      -persistent_memory(workload_, plan_, workload_.elements(all, plan_.tensor, plan_.expert), 0).total());
  for (int stage = 0; stage <= last; ++stage) {
    const DeviceProfile& device = profile_.devices[topology_.tensor_group(0, stage).smallest_device];
    room += static_cast<double>(device.memory_bytes - device.process_bytes);
  }
  const auto inputs =
      static_cast<double>(workload_.sum(layers, [&](int kind) { return kinds[kind].input_bytes; }));
  if (room < inputs) {
    return std::nullopt;
  }
  const double in_flight = std::max(1.0, in_flight_fraction * std::min(micro_batches_, plan_.pipeline));
  const auto saved =
      static_cast<double>(workload_.sum(layers, [&](int kind) { return kinds[kind].saved_bytes; }));
  const double needed = std::clamp((saved - room / in_flight) / std::max(1.0, saved - inputs), 0.0, 1.0);
  const auto recomputed =
      static_cast<int64_t>(constraints_.recompute.value_or(needed) * static_cast<double>(layers.size()));

  double longest = 0;
  std::vector<StageSeconds> stages(plan_.pipeline);
  for (int replica_class = 0; replica_class < topology_.replica_class_count(); ++replica_class) {
    std::vector<double> speeds;
    double total = 0;
    for (int stage = 0; stage <= last; ++stage) {
      const std::vector<BlockSeconds>& seconds =
          replica_classes_[replica_class].seconds[topology_.slot(replica_class, stage).tensor_group];
      total += speeds.emplace_back(
          1 / (least_stage_seconds + workload_.sum(all, [&](int kind) { return seconds[kind].backward(); })));
    }
    for (int stage = 0; stage <= last; ++stage) {
      stages[stage] = stage_seconds(replica_class, stage, all, recomputed, speeds[stage] / total);
    }
    double seconds = step_seconds(stages);
    // With too few micro-batches to keep unequal stages busy, the fastest should take more than its share.
    const auto [slowest, fastest] = std::ranges::minmax_element(speeds);
    if (*slowest < *fastest && micro_batches_ <= plan_.pipeline) {
      for (int stage = 0; stage <= last; ++stage) {
        stages[stage] =
            stage_seconds(replica_class, stage, all, recomputed, stage == fastest - speeds.begin() ? 1 : 0);
      }
      seconds = std::min(seconds, step_seconds(stages));
    }
    // The embedding and the head may suit a degree that the layers do not, so only the layers' part is
    // certain.
    if (!plan_.stage_tensor.empty()) {
      const std::vector<BlockSeconds>& on_last =
          replica_classes_[replica_class].seconds[topology_.slot(replica_class, last).tensor_group];
      const auto compute = [&](int kind) { return on_last[kind].compute.forward; };
      seconds *= workload_.sum(layers, compute) / (least_stage_seconds + workload_.sum(all, compute));
    }
    longest = std::max(longest, seconds);
  }
  return longest;
}

std::optional<std::vector<int>> AnalyticCostModel::fastest_cuts() const {
  Cuts cuts = balanced_cuts(workload_.spec().block_count(), plan_.pipeline, [&](int stage, Range blocks) {
    const auto recomputed = least_recompute(stage, blocks);
    if (!recomputed) {
      return std::numeric_limits<double>::infinity();
    }
    double longest = 0;
    for (int replica_class = 0; replica_class < topology_.replica_class_count(); ++replica_class) {
      const StageSeconds own = stage_seconds(replica_class, stage, blocks, *recomputed);
      longest = std::max(longest, micro_batches_ * own.pass + own.once);
    }
    return longest;
  });
  return cuts.counts.empty() ? std::nullopt : std::optional(std::move(cuts.counts));
}

std::vector<int> AnalyticCostModel::lowest_memory_cuts() const {
  return balanced_cuts(workload_.spec().block_count(), plan_.pipeline,
                       [&](int stage, Range blocks) {
                         return fullness(stage, blocks, recompute_bounds(stage, blocks).second);
                       })
      .counts;
}

double AnalyticCostModel::least_fullness(const std::vector<int>& cuts) const {
  double most = 0;
  Range blocks;
  for (int stage = 0; stage < plan_.pipeline; ++stage) {
    blocks = {blocks.end, blocks.end + cuts[stage]};
    most = std::max(most, fullness(stage, blocks, recompute_bounds(stage, blocks).second));
  }
  return most;
}

std::optional<AnalyticCostModel::Estimate> AnalyticCostModel::with_cuts(const std::vector<int>& cuts) const {
  std::vector<int> counts;
  std::vector<std::vector<StageSeconds>> by_class(replica_classes_.size());
  Range blocks;
  for (int stage = 0; stage < plan_.pipeline; ++stage) {
    blocks = {blocks.end, blocks.end + cuts[stage]};
    const auto recomputed = least_recompute(stage, blocks);
    if (!recomputed) {
      return std::nullopt;
    }
    counts.push_back(static_cast<int>(*recomputed));
    for (int replica_class = 0; replica_class < topology_.replica_class_count(); ++replica_class) {
      by_class[replica_class].push_back(stage_seconds(replica_class, stage, blocks, *recomputed));
    }
  }
  Estimate estimate{plan_};
  estimate.plan.stage_blocks = cuts;
  constraints_.set_recompute(estimate.plan, counts);
  for (const std::vector<StageSeconds>& replica_class : by_class) {
    estimate.seconds = std::max(estimate.seconds, step_seconds(replica_class));
  }
  return estimate;
}

}  // namespace braid::planner
