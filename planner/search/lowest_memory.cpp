// The search for the plan that uses the least memory, for when no fast plan fits.
#include <algorithm>
#include <map>

#include "planner/search/analytic_cost_model.h"
#include "planner/search/search.h"

namespace braid::planner {
namespace {

// Degrees are ranked by a rough bound, the best of them by the analytic model, and the best of those by
// simulation.
constexpr size_t degrees_tried = 64;
constexpr size_t plans_simulated = 8;

using Guess = std::pair<double, parallel::Plan>;  // With its fullness by the analytic model.

void add_lowest_memory_guesses(std::vector<Guess>& guesses, const Problem& problem,
                               const SearchSpace& choices, parallel::Plan plan) {
  plan.zero = choices.zero_stages(plan).front();  // Only under ZeRO does a plan have shard groups.
  const PlanTopology topology(problem.profile, plan);
  plan.replica_batches = choices.shares(plan, topology).front();
  plan.micro_batch = choices.micro_batches(plan).front();
  for (const int zero : choices.zero_stages(plan)) {
    plan.zero = zero;
    const AnalyticCostModel model(problem.workload, problem.profile, topology, problem.constraints, plan);
    const auto fixed = choices.fixed_cuts(plan);
    plan.stage_blocks = fixed ? *fixed : model.lowest_memory_cuts();
    std::vector<int> counts(plan.pipeline);
    for (int stage = 0; stage < plan.pipeline; ++stage) {
      counts[stage] = static_cast<int>(model.recompute_bounds(stage, plan.blocks_of(stage)).second);
    }
    problem.constraints.set_recompute(plan, counts);
    guesses.emplace_back(model.least_fullness(plan.stage_blocks), plan);
  }
}

// Roughly what a rank needs at the least: its share of the state, and one block with its gradient.
int64_t likely_bytes(const Problem& problem, const parallel::Plan& degrees) {
  const Workload& workload = problem.workload;
  const int tensor = degrees.ranks_per_replica() / degrees.pipeline;  // The mean.
  int64_t running = 0;
  for (int kind = 0; kind < workload.kind_count(); ++kind) {
    const BlockDescription& block =
        workload.describe({.tensor = {0, tensor}, .context = {0, degrees.context}})[kind];
    const int64_t own =
        workload.elements({workload.example_of(kind), workload.example_of(kind) + 1}, tensor).dense.trained;
    running = std::max(running, block.saved_bytes + block.scratch_bytes + own * workload.master_bytes());
  }
  return running + least_persistent_bytes(workload, problem.constraints, degrees, tensor);
}

}  // namespace

std::optional<Candidate> lowest_memory_plan(const Problem& problem) {
  const SearchSpace& choices = problem.space;
  // More replicas never need more memory each, unless they bring in smaller devices.
  const bool is_mixed = problem.profile.devices.size() > 1;
  std::vector<int64_t> rooms;
  rooms.reserve(problem.profile.ranks.size());
  for (int rank = 0; rank < problem.profile.rank_count(); ++rank) {
    rooms.push_back(problem.profile.device_of(rank).memory_bytes);
  }
  std::ranges::sort(rooms, std::greater<>());
  std::vector<std::pair<double, const SearchSpace::Degrees*>> degrees;
  for (const SearchSpace::Degrees& choice : choices.degrees()) {
    if (!choice.is_widest && !is_mixed) {
      continue;
    }
    degrees.emplace_back(static_cast<double>(likely_bytes(problem, choice.plan)) /
                             static_cast<double>(rooms[choice.plan.ranks() - 1]),
                         &choice);
  }
  std::ranges::stable_sort(degrees, {}, [](const auto& entry) { return entry.first; });
  std::map<bool, size_t> counts;  // Unequal degrees must not crowd out the others.
  std::erase_if(degrees, [&](const auto& entry) {
    return ++counts[entry.second->plan.stage_tensor.empty()] > degrees_tried;
  });

  std::vector<Guess> guesses;
  for (const auto& [fullness, choice] : degrees) {
    for (parallel::Plan& plan : choices.placements(*choice)) {
      if (!problem.vary || problem.vary(plan)) {
        add_lowest_memory_guesses(guesses, problem, choices, plan);
      }
    }
  }
  std::ranges::stable_sort(guesses, {}, &Guess::first);
  guesses.resize(std::min(guesses.size(), plans_simulated));
  for (auto& [fullness, plan] : guesses) {
    const auto slots = step_memory(problem.workload, problem.profile, PlanTopology(problem.profile, plan),
                                   parallel::Layout(problem.workload.spec(), plan));
    fullness = std::ranges::max(slots, {}, &MemoryUse::fullness).fullness();
  }
  if (guesses.empty()) {
    return std::nullopt;
  }
  return price(problem.workload, problem.profile, std::ranges::min(guesses, {}, &Guess::first).second);
}

}  // namespace braid::planner
