// The options of a plan that the first search leaves off: sequence parallelism, selective recompute, ZeRO
// groups and the other schedules. Each multiplies the number of plans and helps in only some cases, so they
// are tried one after another, on top of those that have helped.

#include <algorithm>

#include "planner/search/search.h"

namespace braid::planner {
namespace {

// Selective recompute is tried only if some plan recomputes, or uses more than this part of the memory.
constexpr double short_of_memory_fullness = 0.5;

// More virtual stages than this seldom pay for their transfers.
constexpr int most_virtual_stages = 4;

// Turns itself on in a plan, if it makes a difference there.
using Option = std::function<bool(parallel::Plan&)>;

// A plainer plan is kept unless an option gains this much.
constexpr double least_gain = 0.01;

// Of the first search's, for each option.
constexpr double option_effort = 0.35;

bool has_layers(const ModelSpec& spec) {
  return std::ranges::any_of(spec.blocks, &BlockSpec::divides_positions);
}

bool use_sequence_parallel(parallel::Plan& plan) { return plan.sequence_parallel = plan.tensor > 1; }
bool use_selective_recompute(parallel::Plan& plan) { return plan.selective_recompute = true; }

// The group is those of a stage's replicas that are in the first one's place, which is a node or a zone.
bool shard_within(parallel::Plan& plan, const std::function<int(int rank)>& place_of) {
  const parallel::Mesh mesh(plan);
  int group = 1;
  while (group < plan.replicas() && place_of(mesh.rank_at({0, group, 0})) == place_of(mesh.rank_at({}))) {
    ++group;
  }
  if (group == 1 || group == plan.replicas() || plan.replicas() % group != 0) {
    return false;
  }
  plan.zero_group = group;
  return true;
}

Option on_schedule(parallel::Schedule schedule, int virtual_stages, int layers) {
  return [=](parallel::Plan& plan) {
    if (plan.pipeline == 1 || (virtual_stages > 1 && plan.pipeline * virtual_stages > layers)) {
      return false;
    }
    plan.schedule = schedule;
    plan.virtual_stages = virtual_stages;
    return true;
  };
}

std::vector<Option> open_options(const Problem& problem, bool is_short_of_memory) {
  const parallel::PlanConstraints& constraints = problem.constraints;
  const ModelSpec& spec = problem.workload.spec();
  std::vector<Option> options;
  if (!constraints.sequence_parallel && has_layers(spec)) {
    options.emplace_back(use_sequence_parallel);
  }
  if (!constraints.selective_recompute && is_short_of_memory) {
    options.emplace_back(use_selective_recompute);
  }
  const Profile& profile = problem.profile;
  const bool may_group = !constraints.zero_group && constraints.zero != 0;
  if (may_group && profile.nodes.size() > 1) {
    options.emplace_back([&](parallel::Plan& plan) {
      return shard_within(plan, [&](int rank) { return profile.ranks[rank].node; });
    });
  }
  if (may_group && profile.zone_count() > 1) {
    options.emplace_back([&](parallel::Plan& plan) {
      return shard_within(plan, [&](int rank) { return profile.node_of(rank).zone; });
    });
  }
  const int layers = spec.block_count() - 2;
  if (!constraints.schedule) {
    options.push_back(on_schedule(parallel::Schedule::zero_bubble, 1, layers));
  }
  if (constraints.schedule.value_or(parallel::Schedule::interleaved) == parallel::Schedule::interleaved &&
      !constraints.virtual_stages) {
    // If the schedule is pinned, the first search has already tried the default.
    for (int rounds = parallel::default_virtual_stages + (constraints.schedule ? 1 : 0);
         rounds <= most_virtual_stages; ++rounds) {
      options.push_back(on_schedule(parallel::Schedule::interleaved, rounds, layers));
    }
  }
  return options;
}

// Keeps the best of each set of degrees and ZeRO stage. Returns whether the best of all is a new one.
bool merge(std::vector<Candidate>& found, std::vector<Candidate> more, const Goal& goal, size_t count) {
  const auto family = [](const Candidate& candidate) { return family_of(candidate.plan); };
  const auto score = [&](const Candidate& candidate) { return goal.score(candidate); };
  const parallel::Plan best = found.empty() ? parallel::Plan() : found.front().plan;
  const double best_score = found.empty() ? 0 : score(found.front());
  for (Candidate& candidate : more) {
    if (score(candidate) < best_score && score(candidate) >= (1 - least_gain) * best_score) {
      continue;
    }
    const auto incumbent = std::ranges::find(found, family(candidate), family);
    if (incumbent == found.end()) {
      found.push_back(std::move(candidate));
    } else if (score(candidate) < (1 - least_gain) * score(*incumbent)) {
      *incumbent = std::move(candidate);
    }
  }
  std::ranges::stable_sort(found, {}, score);
  found.resize(std::min(found.size(), count));
  return !found.empty() && found.front().plan != best;
}

}  // namespace

std::vector<Candidate> with_options(const Problem& problem, std::vector<Candidate> found, size_t count) {
  if (problem.space.is_one_plan()) {
    return found;
  }
  const bool is_short_of_memory =
      found.empty() || std::ranges::any_of(found, [](const Candidate& candidate) {
        return candidate.plan.recompute > 0 || candidate.fullest.fullness() > short_of_memory_fullness;
      });
  std::vector<Option> adopted;
  for (const Option& option : open_options(problem, is_short_of_memory)) {
    Problem varied = problem;
    varied.effort *= option_effort;
    varied.vary = [&](parallel::Plan& plan) {
      for (const Option& earlier : adopted) {
        earlier(plan);
      }
      return option(plan);
    };
    if (found.size() == count) {
      varied.score_to_beat = problem.goal.score(found.back());
    }
    std::vector<Candidate> more = best_plans(varied, count);
    std::erase_if(more, [&](const Candidate& candidate) {
      return problem.goal.score(candidate) > (1 - least_gain) * varied.score_to_beat;
    });
    if (merge(found, std::move(more), problem.goal, count) || found.empty()) {
      adopted.push_back(option);
    }
  }
  return found;
}

std::optional<Candidate> lowest_memory_with_options(const Problem& problem) {
  std::optional<Candidate> plain = lowest_memory_plan(problem);
  if (!plain || plain->fits() || problem.space.is_one_plan()) {
    return plain;
  }
  Problem varied = problem;
  varied.vary = [&](parallel::Plan& plan) {
    if (!problem.constraints.sequence_parallel && has_layers(problem.workload.spec())) {
      use_sequence_parallel(plan);
    }
    if (!problem.constraints.selective_recompute) {
      use_selective_recompute(plan);
    }
    return true;
  };
  const std::optional<Candidate> low_memory = lowest_memory_plan(varied);
  return low_memory && low_memory->fullest.fullness() < plain->fullest.fullness() ? low_memory : plain;
}

}  // namespace braid::planner
