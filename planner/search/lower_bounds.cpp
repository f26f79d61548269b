#include "planner/search/lower_bounds.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>

#include "planner/search/analytic_cost_model.h"

namespace braid::planner {
namespace {

// The least that any device takes for a sample, by tensor degree.
class SampleSeconds {
 public:
  // Experts run most efficiently with the fewest on each rank. All-to-alls count as free.
  SampleSeconds(const Workload& workload, const Profile& profile, int context)
      : workload_(workload), profile_(profile), context_(context) {
    for (int degree = 2; degree <= std::min<int64_t>(workload.spec().expert_count(), profile.rank_count());
         ++degree) {
      expert_ = workload.spec().expert_count() % degree == 0 ? degree : expert_;
    }
    std::vector<int> sizes(profile.nodes.size());
    for (const Profile::Rank& rank : profile.ranks) {
      largest_node_ = std::max(largest_node_, ++sizes[rank.node]);
    }
    for (const NodeProfile& node : profile.nodes) {
      inside_ = std::max(inside_, node.inside.bytes_per_second);
      network_ = std::max(network_, node.network.bytes_per_second);
    }
  }

  // In micro-batches of at most `most` samples.
  double operator()(int tensor, int64_t most) {
    constexpr int64_t past_all_overheads = 64;
    const auto samples =
        static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::min(most, past_all_overheads))));
    const auto known = known_.find({tensor, samples});
    if (known != known_.end()) {
      return known->second;
    }
    double least = samples > 1 ? (*this)(tensor, samples / 2) : std::numeric_limits<double>::infinity();
    const bool leaves_node = tensor > largest_node_;
    TensorGroup tensor_group{
        .links = {.size = tensor,
                  .leaves_node = leaves_node,
                  .seconds_per_byte = 1 / (leaves_node ? network_ : std::max(inside_, network_))},
        .context_links = {.size = context_},
        .expert_links = {.size = expert_}};
    for (int device = 0; device < std::ssize(profile_.devices); ++device) {
      tensor_group.devices = {device};
      const auto kinds = block_seconds(workload_, profile_, tensor_group, static_cast<double>(samples));
      const double seconds = workload_.sum({0, workload_.spec().block_count()}, [&](int kind) {
        const BlockSeconds& block = kinds[kind];
        return block.compute.forward + block.tensor.forward + block.compute.backward + block.tensor.backward;
      });
      least = std::min(least, seconds / static_cast<double>(samples));
    }
    return known_[{tensor, samples}] = least;
  }

 private:
  const Workload& workload_;
  const Profile& profile_;
  int context_;
  int expert_ = 1;
  int largest_node_ = 0;
  double inside_ = 0;
  double network_ = 0;
  std::map<std::pair<int, int64_t>, double> known_;
};

// For each number N of ranks, the most that N of `values` add up to, or the least.
template <class Order>
std::vector<double> best_totals(std::vector<double> values, Order order) {
  std::ranges::sort(values, order);
  std::vector<double> totals{0};
  for (const double value : values) {
    totals.push_back(totals.back() + value);
  }
  return totals;
}

// False only if the fullest rank needs more than `room` for tensors under every plan of these degrees.
bool might_fit(const Workload& workload, const parallel::PlanConstraints& constraints,
               const parallel::Plan& degrees, int64_t room) {
  if (least_persistent_bytes(workload, constraints, degrees, degrees.tensor) > room) {
    return false;
  }
  const ActivationMemoryOptions lowest_memory{
      .sequence_parallel = degrees.tensor > 1 && constraints.sequence_parallel.value_or(true),
      .selective_recompute = constraints.selective_recompute.value_or(true)};
  const auto overflows = [&](int kind, ActivationMemoryOptions activation_memory) {
    const BlockShape shape{.tensor = {0, degrees.tensor},
                           .activation_memory = activation_memory,
                           .context = {0, degrees.context}};
    return workload.describe(shape)[kind].scratch_bytes > room;
  };
  for (int kind = 0; kind < workload.kind_count(); ++kind) {
    if (overflows(kind, {}) && overflows(kind, lowest_memory)) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::vector<LowerBound> sorted_lower_bounds(const Problem& problem) {
  const Profile& profile = problem.profile;
  const std::vector<int> node_sizes = profile.node_sizes();
  std::vector<double> speeds;
  std::vector<double> prices;
  int64_t room = 0;
  for (const auto& [device, node] : profile.ranks) {
    speeds.push_back(problem.space.speeds()[device]);
    prices.push_back(profile.nodes[node].price_per_hour / node_sizes[node]);
    room = std::max(room, profile.devices[device].memory_bytes - profile.devices[device].process_bytes);
  }
  speeds = best_totals(std::move(speeds), std::greater<>());
  prices = best_totals(std::move(prices), std::less<>());

  SampleSeconds sample_seconds(problem.workload, profile, problem.constraints.context.value_or(1));
  std::vector<LowerBound> bounds;
  for (const SearchSpace::Degrees& choice : problem.space.degrees()) {
    const parallel::Plan& degrees = choice.plan;
    const bool is_uniform = degrees.stage_tensor.empty();
    if (is_uniform != (problem.stages == Problem::Stages::of_one_degree) ||
        !might_fit(problem.workload, problem.constraints, degrees, room)) {
      continue;
    }
    const int64_t batch = problem.workload.batch();
    const int64_t share = ceil_div(batch, degrees.data);
    const int64_t largest =
        problem.constraints.micro_batch.value_or(profile.devices.size() > 1 ? batch : share);
    // What a sample takes of all the ranks together, at the most efficient of the degrees.
    double rank_seconds = degrees.tensor * sample_seconds(degrees.tensor, largest);
    for (const int degree : degrees.stage_tensor) {
      rank_seconds = std::min(rank_seconds, degree * sample_seconds(degree, largest));
    }
    const double samples =
        std::max(static_cast<double>(share), static_cast<double>(batch) * degrees.context *
                                                 degrees.ranks_per_replica() / speeds[degrees.ranks()]);
    const bool has_full_bubble = is_uniform && !problem.vary &&
                                 problem.constraints.schedule.value_or(parallel::Schedule::one_f_one_b) ==
                                     parallel::Schedule::one_f_one_b;
    const double seconds =
        (samples + (has_full_bubble ? degrees.pipeline - 1 : 0)) / degrees.ranks_per_replica() * rank_seconds;
    const double price = prices[degrees.ranks()];
    bounds.push_back({.degrees = &choice,
                      .seconds = seconds,
                      .price_per_hour = price,
                      .score = problem.goal.score(seconds, price)});
  }
  std::ranges::stable_sort(bounds, {}, &LowerBound::score);
  return bounds;
}

}  // namespace braid::planner
