#include "planner/search/search_space.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <utility>

#include "planner/search/stage_degrees.h"

namespace braid::planner {
namespace {

// Up to these, every number is tried.
constexpr int few_ranks = 64;  // Beyond it, a tensor group that leaves its node takes whole nodes.
constexpr int few_replicas = 32;
constexpr int64_t few_samples = 64;

// Beyond those, each number of replicas that is tried is at most this part of the last, and each micro-batch
// size at least this multiple of the last. Small sizes and divisors of the batch are always tried.
constexpr double replica_count_step = 0.9;
constexpr double micro_batch_step = 1.5;
constexpr int64_t largest_small_micro_batch = 8;

// Up to this, any context or expert degree that divides the ranks is tried.
constexpr int small_degree = 8;

// With fewer tokens of a sample on each rank, tensor parallelism and recompute save memory more cheaply.
constexpr int64_t least_context_tokens = 4096;

// Large enough to hide a GPU's overheads.
constexpr int64_t typical_micro_batch = 4;

std::vector<double> device_speeds(const Workload& workload, const Profile& profile) {
  std::vector<double> speeds(profile.devices.size());
  for (int device = 0; device < std::ssize(speeds); ++device) {
    speeds[device] = 1 / model_seconds(workload, profile, {.devices = {device}}, typical_micro_batch);
  }
  const double fastest = std::ranges::max(speeds);
  for (double& speed : speeds) {
    speed /= fastest;
  }
  return speeds;
}

}  // namespace

std::vector<int64_t> shares_by_speed(int64_t batch, const std::vector<double>& speeds) {
  const double total = std::accumulate(speeds.begin(), speeds.end(), 0.0);
  std::vector<int64_t> shares;
  std::set<std::pair<double, size_t>> next_ends;
  int64_t left = batch;
  for (const double speed : speeds) {
    left -= shares.emplace_back(static_cast<int64_t>(static_cast<double>(batch) * speed / total));
    next_ends.emplace(static_cast<double>(shares.back() + 1) / speed, shares.size() - 1);
  }
  for (; left > 0; --left) {
    const size_t replica = next_ends.extract(next_ends.begin()).value().second;
    next_ends.emplace(static_cast<double>(++shares[replica] + 1) / speeds[replica], replica);
  }
  return shares;
}

std::vector<int> context_degrees(const ModelSpec& spec, const parallel::PlanConstraints& constraints,
                                 int ranks, bool if_nothing_fits) {
  const bool pins_other_degrees =
      (constraints.data || constraints.replica_batches) &&
      (constraints.stage_tensor ||
       (constraints.tensor && (constraints.pipeline || constraints.stage_blocks)));
  std::vector<int> degrees;
  if (constraints.context || pins_other_degrees) {
    return degrees;
  }
  for (int degree = 2; degree <= std::min<int64_t>(ranks, spec.context_heads); ++degree) {
    const bool is_usual =
        std::has_single_bit(static_cast<unsigned>(degree)) || (degree <= small_degree && ranks % degree == 0);
    if (is_usual && (if_nothing_fits || spec.longest_sample() >= degree * least_context_tokens)) {
      degrees.push_back(degree);
    }
  }
  return degrees;
}

SearchSpace::SearchSpace(const Workload& workload, const Profile& profile,
                         const parallel::PlanConstraints& constraints, std::optional<int> ranks)
    : workload_(workload),
      profile_(profile),
      constraints_(constraints),
      speeds_(device_speeds(workload, profile)),
      orders_(profile, speeds_),
      device_counts_(profile.devices.size()) {
  for (const Profile::Rank& rank : profile.ranks) {
    ++device_counts_[rank.device];
  }
  if (ranks) {
    for (parallel::Plan& plan : possible_degrees(workload.spec(), constraints, *ranks)) {
      degrees_.push_back({.plan = std::move(plan)});
    }
  } else {
    list_uniform_degrees();
  }
  // Pinned keys that leave one choice of equal degrees name that plan.
  const auto is_staged = [](const Degrees& each) { return !each.plan.stage_tensor.empty(); };
  const bool pins_the_rest = constraints.zero && constraints.micro_batch && constraints.recompute;
  if (pins_the_rest && std::ssize(degrees_) - std::ranges::count_if(degrees_, is_staged) == 1) {
    degrees_.resize(1);
  } else {
    list_stage_degrees(ranks);
  }
  is_one_plan_ = degrees_.size() == 1 && pins_the_rest;
}

void SearchSpace::list_uniform_degrees() {
  const int ranks = profile_.rank_count();
  const int largest_node = orders_.largest_node();
  for (int tensor = 1, most = parallel::largest_tensor_degree(workload_.spec(), ranks); tensor <= most;
       ++tensor) {
    if (ranks > few_ranks && tensor > largest_node && tensor % largest_node != 0 &&
        constraints_.tensor != tensor) {
      continue;
    }
    for (int pipeline = 1; pipeline <= std::min(ranks / tensor, workload_.spec().block_count()); ++pipeline) {
      if (constraints_.tensor.value_or(tensor) != tensor ||
          constraints_.pipeline.value_or(pipeline) != pipeline) {
        continue;
      }
      bool is_widest = true;
      for (const int data : replica_counts(tensor * pipeline)) {
        const parallel::Plan plan{.data = data,
                                  .tensor = tensor,
                                  .pipeline = pipeline,
                                  .context = constraints_.context.value_or(1)};
        if (allows_degrees(constraints_, plan)) {
          degrees_.push_back({.plan = plan, .is_widest = std::exchange(is_widest, false)});
        }
      }
    }
  }
}

// Given `ranks`, `possible_degrees` has already listed the pinned ones, and all those of a small cluster.
void SearchSpace::list_stage_degrees(std::optional<int> ranks) {
  const int all = profile_.rank_count();
  const auto add = [&](parallel::Plan plan, bool has_order) {
    if (!plan.stage_tensor.empty() && allows_degrees(constraints_, plan)) {
      degrees_.push_back({.plan = std::move(plan), .has_order = has_order});
    }
  };
  if (constraints_.stage_tensor) {
    parallel::Plan plan{.context = constraints_.context.value_or(1)};
    plan.set_stage_tensor(*constraints_.stage_tensor);
    for (const int data : ranks ? std::vector<int>() : replica_counts(plan.ranks_per_replica())) {
      plan.data = data;
      add(plan, /*has_order=*/false);
    }
  } else if (all <= most_ranks_for_any_stage_degrees) {
    for (int count = ranks ? 0 : all; count > 0; --count) {
      for (parallel::Plan& plan : possible_degrees(workload_.spec(), constraints_, count)) {
        add(std::move(plan), /*has_order=*/false);
      }
    }
  } else if (!constraints_.tensor && !constraints_.rank_order) {
    for (parallel::Plan& plan : degrees_by_kind_of_node(workload_.spec(), profile_, orders_)) {
      if (ranks.value_or(plan.ranks()) == plan.ranks()) {
        add(std::move(plan), /*has_order=*/true);
      }
    }
  }
}

// From the most down. Among many, a number is worth trying if it fills the devices of a kind, or if no
// smaller one gives the busiest replica the same share; of the latter, one in every tenth or so is enough.
std::vector<int> SearchSpace::replica_counts(int group) const {
  group *= constraints_.context.value_or(1);
  const int most = profile_.rank_count() / group;
  const int pinned = constraints_.replica_batches ? static_cast<int>(constraints_.replica_batches->size())
                                                  : constraints_.data.value_or(0);
  if (pinned > 0) {
    return pinned <= most ? std::vector{pinned} : std::vector<int>();
  }
  std::vector<int> counts(most > 0 ? 1 : 0, most);
  for (int data = most; data > 0; --data) {
    if (data > few_replicas) {
      data = std::max(few_replicas,
                      static_cast<int>(ceil_div(workload_.batch(), ceil_div(workload_.batch(), data))));
      if (data > few_replicas && counts.size() > 2 && workload_.batch() % data != 0 &&
          data > replica_count_step * counts.back()) {
        continue;
      }
    }
    if (data < most) {
      counts.push_back(data);
    }
  }
  for (size_t device = 0; device < device_counts_.size() && most > few_replicas; ++device) {
    const int data = device_counts_[device] / group;
    if (data > 0 && std::ranges::count(counts, data) == 0) {
      counts.push_back(data);
    }
  }
  return counts;
}

// Only those that leave no replica without experts, and among many, only those that give all the same number.
std::vector<int> SearchSpace::expert_degrees(const parallel::Plan& plan) const {
  std::vector degrees{constraints_.expert.value_or(1)};
  const int64_t experts = constraints_.expert || is_one_plan_ ? 0 : workload_.spec().expert_count();
  for (int degree = 2; degree <= std::min<int64_t>(plan.replicas(), experts); ++degree) {
    if (plan.replicas() % degree == 0 &&
        (experts % degree == 0 || degree <= small_degree || degree == plan.replicas())) {
      degrees.push_back(degree);
    }
  }
  return degrees;
}

std::vector<parallel::Plan> SearchSpace::placements(const Degrees& degrees) const {
  parallel::Plan plan = degrees.plan;
  plan.sample_group = workload_.spec().sample_group;
  constraints_.set_options(plan);
  std::vector ways{constraints_.placement.value_or(parallel::RankPlacement::data_first)};
  if (!constraints_.placement && plan.replicas() > 1 && plan.pipeline > 1 && !is_one_plan_ &&
      !degrees.has_order && (profile_.nodes.size() > 1 || profile_.devices.size() > 1)) {
    ways.push_back(parallel::RankPlacement::pipeline_first);
  }
  const bool is_order_fixed = constraints_.rank_order || is_one_plan_ || degrees.has_order;
  std::vector<parallel::Plan> plans;
  for (const parallel::RankPlacement way : ways) {
    plan.placement = way;
    for (const std::vector<Range>& order :
         is_order_fixed ? std::vector(1, constraints_.rank_order.value_or(degrees.plan.rank_order))
                        : orders_.for_plan(plan)) {
      for (const int expert : expert_degrees(plan)) {
        plans.push_back(plan);
        plans.back().rank_order = order;
        plans.back().expert = expert;
      }
    }
  }
  return plans;
}

std::vector<std::vector<int64_t>> SearchSpace::shares(const parallel::Plan& plan,
                                                      const PlanTopology& topology) const {
  if (constraints_.replica_batches) {
    return {*constraints_.replica_batches};
  }
  if (is_one_plan_ || plan.context > 1 || plan.expert > 1 || topology.replica_class_count() == 1 ||
      topology.tensor_groups.size() == 1) {
    return {{}};
  }
  const int64_t samples = std::min(typical_micro_batch, plan.largest_share(workload_.batch()));
  std::vector<double> seconds;
  seconds.reserve(topology.tensor_groups.size());
  for (const TensorGroup& tensor_group : topology.tensor_groups) {
    seconds.push_back(model_seconds(workload_, profile_, tensor_group, samples));
  }
  // All replicas have the same cuts, so each is as slow as the stage in which it is furthest behind the
  // others.
  std::vector<double> speeds(plan.data, 1);
  for (int stage = 0; stage < plan.pipeline; ++stage) {
    const auto seconds_of = [&](int replica_class) {
      return seconds[topology.slot(replica_class, stage).tensor_group];
    };
    double least = seconds_of(0);
    for (int replica_class = 1; replica_class < topology.replica_class_count(); ++replica_class) {
      least = std::min(least, seconds_of(replica_class));
    }
    for (int replica_class = 0; replica_class < topology.replica_class_count(); ++replica_class) {
      for (const int replica : topology.replica_classes[replica_class]) {
        speeds[replica] = std::min(speeds[replica], least / seconds_of(replica_class));
      }
    }
  }
  parallel::Plan uneven = plan;
  uneven.replica_batches = shares_by_speed(workload_.batch(), speeds);
  uneven.align_to_sample_groups();
  for (int replica = 0; replica < plan.data; ++replica) {
    if (uneven.replica_batches[replica] != plan.samples_of(replica, workload_.batch()).size()) {
      return {{}, uneven.replica_batches};
    }
  }
  return {{}};
}

std::vector<int64_t> SearchSpace::micro_batches(const parallel::Plan& plan) const {
  if (constraints_.micro_batch) {
    return {*constraints_.micro_batch};
  }
  const int64_t share = ceil_div(plan.largest_share(workload_.batch()), plan.sample_group);
  std::vector<int64_t> sizes{1};
  for (int64_t size = 1; size < share;) {
    size = ceil_div(share, ceil_div(share, size) - 1);  // The least that makes fewer micro-batches.
    if (share <= few_samples || size <= largest_small_micro_batch || share % size == 0 ||
        static_cast<double>(size) >= micro_batch_step * static_cast<double>(sizes.back())) {
      sizes.push_back(size);
    }
  }
  for (int64_t& size : sizes) {
    size *= plan.sample_group;
  }
  return sizes;
}

std::vector<int> SearchSpace::zero_stages(const parallel::Plan& plan) const {
  if (constraints_.zero) {
    return {*constraints_.zero};
  }
  if (plan.zero_group > 0 && plan.zero_group < plan.replicas()) {
    return {1, 2, 3};
  }
  return plan.replicas() > 1 ? std::vector{0, 1, 2, 3} : std::vector{0};
}

std::optional<std::vector<int>> SearchSpace::fixed_cuts(const parallel::Plan& plan) const {
  if (constraints_.stage_blocks || (!is_one_plan_ && plan.pipeline > 1)) {
    return constraints_.stage_blocks;
  }
  return parallel::even_stage_blocks(workload_.spec(), plan.pipeline);
}

}  // namespace braid::planner
