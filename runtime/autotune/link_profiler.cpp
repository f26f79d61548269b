#include "runtime/autotune/link_profiler.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "kernels/device.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/all_to_all.h"
#include "planner/network_survey.h"
#include "planner/profiling.h"
#include "support/statistics.h"
#include "support/stopwatch.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

// A transfer that takes this long is past its latency, and past any burst that a limited link allows.
constexpr double long_enough_transfer = 0.02;

// The largest buffer to time is a quarter of the spare memory, within these limits.
constexpr int64_t spare_memory_divisor = 4;
constexpr int64_t least_buffer_bytes = 256 * kibibyte;
constexpr int64_t most_cpu_buffer_bytes = 16 * mebibyte;
constexpr int64_t most_gpu_buffer_bytes = 32 * mebibyte;

// Sizes start three steps below that, and grow until a transfer takes long enough.
constexpr int64_t size_step = 4;

constexpr int latency_repeats = 5;
constexpr int sizing_repeats = 2;
constexpr int bandwidth_repeats = 3;

constexpr double timer_resolution_seconds = 1e-7;

// Runs transfers in all of some groups at once. A rank that is in none only keeps in step.
class TransferTimer {
 public:
  TransferTimer(const planner::RankGroups& groups, const kernels::Device& device, int64_t spare_bytes,
                parallel::Communicator& world)
      : device_(device),
        world_(world),
        most_bytes_(std::clamp(spare_bytes / spare_memory_divisor, least_buffer_bytes,
                               device.is_gpu() ? most_gpu_buffer_bytes : most_cpu_buffer_bytes)) {
    for (const std::vector<int>& members : groups) {
      if (std::ranges::count(members, world.rank()) > 0) {
        group_ = world.subgroup(members);
      }
    }
  }

  // By rank, what its group's transfers came to. The rate is of the whole buffer.
  std::vector<planner::LinkSpeed> measure(CollectiveKind kind) {
    const double latency = seconds_for(kind, kibibyte, latency_repeats);
    int64_t bytes = most_bytes_ / (size_step * size_step * size_step);
    while (bytes * size_step <= most_bytes_ &&
           largest_of(world_, {seconds_for(kind, bytes, sizing_repeats)})[0] < long_enough_transfer) {
      bytes *= size_step;
    }
    const double seconds = seconds_for(kind, bytes, bandwidth_repeats);
    std::vector<planner::LinkSpeed> links;
    for (const auto& theirs : gather_numbers(world_, {latency, std::max(seconds - latency, seconds / 2)})) {
      links.push_back({theirs[0], static_cast<double>(bytes) / theirs[1]});
    }
    return links;
  }

 private:
  // The median of some transfers, back to back, after one that lines the ranks up.
  double seconds_for(CollectiveKind kind, int64_t bytes, int repeats) {
    at::Tensor data;
    at::Tensor inbox;
    try {
      with_synced_allocations(world_, [&] {
        if (group_) {
          data = at::zeros({round_up(bytes / element_bytes(Precision::fp32), group_->size())},
                           at::device(device_.id()).dtype(at::kFloat));
          const bool is_in_place = kind != CollectiveKind::exchange && kind != CollectiveKind::all_to_all;
          inbox = is_in_place ? data : data.clone();
        }
      });
    } catch (const parallel::RankOutOfMemory&) {
      group_.reset();  // Unwinding it would abort NCCL.
      throw;
    }
    if (!group_) {
      return 0;
    }
    std::vector<double> times;
    for (int repeat = 0; repeat <= repeats; ++repeat) {
      const auto timer = device_.start_timer();
      start(kind, data, inbox).wait();
      timer->stop();
      if (repeat > 0) {
        times.push_back(std::max(timer_resolution_seconds, timer->seconds()));
      }
    }
    return median(times);
  }

  parallel::Work start(CollectiveKind kind, const at::Tensor& data, const at::Tensor& inbox) const {
    if (kind == CollectiveKind::all_reduce) {
      return group_->all_reduce(data);
    }
    if (kind == CollectiveKind::all_to_all) {
      return all_to_all(*group_, data.chunk(group_->size()), inbox.chunk(group_->size()));
    }
    if (kind == CollectiveKind::reduce_scatter) {
      return group_->reduce_scatter(data);
    }
    if (kind == CollectiveKind::all_gather) {
      return group_->all_gather(data);
    }
    const int size = group_->size();
    return group_->exchange({{(group_->rank() + 1) % size, data}},
                            {{(group_->rank() + size - 1) % size, inbox}});
  }

  const kernels::Device& device_;
  parallel::Communicator& world_;
  int64_t most_bytes_;
  std::unique_ptr<parallel::Communicator> group_;
};

// Two nodes transfer between as many pairs of their ranks as they have.
void measure_networks(planner::Profile& profile, const planner::RankGroups& nodes,
                      const kernels::Device& device, int64_t spare_bytes, parallel::Communicator& world) {
  planner::NetworkSurvey survey(static_cast<int>(nodes.size()));
  for (auto round = survey.next_round(); !round.empty(); round = survey.next_round()) {
    planner::RankGroups pairs;
    for (const auto& [a, b] : round) {
      for (size_t i = 0; i < std::min(nodes[a].size(), nodes[b].size()); ++i) {
        pairs.push_back({nodes[a][i], nodes[b][i]});
      }
    }
    const std::vector<planner::LinkSpeed> by_rank =
        TransferTimer(pairs, device, spare_bytes, world).measure(CollectiveKind::exchange);
    std::vector<planner::LinkSpeed> links;
    for (const auto& [a, b] : round) {
      const int64_t width = std::min(std::ssize(nodes[a]), std::ssize(nodes[b]));
      links.push_back(planner::median_link(by_rank, {nodes[a].begin(), nodes[a].begin() + width}));
      links.back().bytes_per_second *= static_cast<double>(width);
    }
    survey.record_round(round, links);
  }
  survey.apply_to(profile);
  planner::equalize_similar_links(profile, &planner::NodeProfile::network);
}

}  // namespace

void measure_links(planner::Profile& profile, const kernels::Device& device, int64_t spare_bytes,
                   parallel::Communicator& world) {
  planner::RankGroups nodes(profile.nodes.size());
  for (int rank = 0; rank < profile.rank_count(); ++rank) {
    nodes[profile.ranks[rank].node].push_back(rank);
  }
  planner::RankGroups rings = nodes;
  std::erase_if(rings, [](const std::vector<int>& ranks) { return ranks.size() == 1; });
  if (!rings.empty()) {
    const std::vector<planner::LinkSpeed> links =
        TransferTimer(rings, device, spare_bytes, world).measure(CollectiveKind::exchange);
    for (const std::vector<int>& ranks : rings) {
      const planner::LinkSpeed link = planner::median_link(links, ranks);
      const double oversubscription = profile.oversubscription(ranks.front());
      profile.nodes[profile.ranks[ranks.front()].node].inside = {link.latency / oversubscription,
                                                                 link.bytes_per_second * oversubscription};
    }
    planner::equalize_similar_links(profile, &planner::NodeProfile::inside);
  }
  if (nodes.size() > 1) {
    measure_networks(profile, nodes, device, spare_bytes, world);
  }
  profile.collectives.clear();
}

void measure_collectives(planner::Profile& profile, const std::vector<parallel::Plan>& plans,
                         const kernels::Device& device, const ProfilingBudget& budget,
                         parallel::Communicator& world) {
  const Stopwatch whole;
  const auto measure = [&](const parallel::Mesh& mesh, parallel::Axis axis, int degree,
                           std::vector<CollectiveKind> kinds) {
    const planner::RankGroups groups = planner::groups_along(mesh, axis, degree);
    std::vector<int> ranks;
    for (const std::vector<int>& group : groups) {
      ranks.insert(ranks.end(), group.begin(), group.end());
    }
    const planner::GroupLinks links = kinds.front() == CollectiveKind::all_to_all
                                          ? planner::all_to_all_links(profile, ranks, degree)
                                          : planner::ring_links(profile, ranks, degree);
    std::erase_if(kinds,
                  [&](CollectiveKind kind) { return profile.collectives.contains(links.route(kind)); });
    if (links.size == 1 || kinds.empty() || largest_of(world, {whole.seconds()})[0] > budget.seconds) {
      return;
    }
    TransferTimer timer(groups, device, budget.bytes, world);
    for (const CollectiveKind kind : kinds) {
      planner::set_collective_correction(profile, links, kind,
                                         planner::median_link(timer.measure(kind), ranks));
    }
  };
  for (const parallel::Plan& plan : plans) {
    const parallel::Mesh mesh(plan);
    const std::vector summed{CollectiveKind::all_reduce};
    const std::vector halves{CollectiveKind::reduce_scatter, CollectiveKind::all_gather};
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      measure(mesh, parallel::Axis::tensor, plan.tensor_of(stage), summed);
      if (plan.sequence_parallel) {
        measure(mesh, parallel::Axis::tensor, plan.tensor_of(stage), halves);
      }
    }
    measure(mesh, parallel::Axis::shard, plan.shard_degree(), plan.zero == 0 ? summed : halves);
    measure(mesh, parallel::Axis::replicate, plan.replicate_degree(), summed);
    measure(mesh, parallel::Axis::context, plan.context, {CollectiveKind::all_to_all});
    measure(mesh, parallel::Axis::expert, plan.expert, {CollectiveKind::all_to_all});
  }
}

}  // namespace braid::runtime
