#include "planner/alternatives.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/units.h"

namespace braid::planner {
namespace {

// Plans whose scores are within half a percent count as equal.
constexpr double least_difference_percent = 0.5;

// The pipeline that people would try has a stage on each node, within these limits.
constexpr int least_layers_per_stage = 4;
constexpr int most_usual_stages = 16;

const char* slowdown_cause(TimeUse::Part part) {
  switch (part) {
    case TimeUse::compute:
      return "it computes less efficiently";
    case TimeUse::recompute:
      return "it has to recompute";
    case TimeUse::tensor:
      return "it waits on its tensor groups";
    case TimeUse::data:
      return "it waits on its replicas";
    case TimeUse::pipeline:
      return "its stages wait for one another";
    case TimeUse::all_to_all:
      return "it waits on its context or expert groups";
    case TimeUse::update:
      break;
  }
  return "its update takes longer";
}

std::string verdict_on(const Candidate& other, const Candidate& best, const Goal& goal) {
  if (!other.fits()) {
    const MemoryUse& use = other.fullest;
    const int64_t state = use.weights + use.gradients + use.optimizer;
    return fmt::format("does not fit: it needs {} of {}, of which {} is {}", format_bytes(use.total()),
                       format_bytes(use.limit), format_bytes(std::max(state, use.activations)),
                       state > use.activations ? "weights, gradients and optimizer" : "activations");
  }
  if (other.plan == best.plan) {
    return "is the best plan";
  }
  const double overrun = goal.overrun(other.seconds(), other.price_per_hour);
  if (overrun > 1) {
    return fmt::format("goes {:.0f}% over the budget or the deadline", 100 * (overrun - 1));
  }
  if (goal.least_cost && best.price_per_hour == 0) {
    return other.price_per_hour > 0 ? "uses nodes that are not free" : verdict_on(other, best, {});
  }
  const double excess = 100 * (goal.score(other) / goal.score(best) - 1);
  if (excess < least_difference_percent) {
    return "is as good";
  }
  const double more_cost = other.seconds() * other.price_per_hour - best.seconds() * best.price_per_hour;
  if (goal.least_cost && 2 * (other.traffic.cost - best.traffic.cost) * seconds_per_hour > more_cost) {
    return fmt::format("costs {:.0f}% more: it sends {} between zones in each step", excess,
                       format_bytes(std::llround(other.traffic.bytes)));
  }
  // Cost is time on each device, so there the parts are compared in proportion.
  const double scale = goal.least_cost ? other.price_per_hour / best.price_per_hour : 1;
  const auto loss_in = [&](size_t part) { return scale * other.time.parts[part] - best.time.parts[part]; };
  size_t worst = 0;
  for (size_t part = 1; part < other.time.parts.size(); ++part) {
    worst = loss_in(part) > loss_in(worst) ? part : worst;
  }
  return fmt::format("{} {:.0f}% {}: {} ({} of its {} a step)", goal.least_cost ? "costs" : "takes", excess,
                     goal.least_cost ? "more" : "longer", slowdown_cause(static_cast<TimeUse::Part>(worst)),
                     format_seconds(other.time.parts[worst]), format_seconds(other.seconds()));
}

}  // namespace

std::optional<Candidate> best_uniform_plan(const Planner& planner, const std::vector<Candidate>& ranking,
                                           size_t count) {
  const auto is_uniform = [](const Candidate& each) { return each.plan.stage_tensor.empty(); };
  if (const auto listed = std::ranges::find_if(ranking, is_uniform); listed != ranking.end()) {
    return *listed;
  }
  const std::vector<Candidate> found = planner.without_stage_degrees().search(count);
  return found.empty() || !is_uniform(found.front()) ? std::nullopt : std::optional(found.front());
}

std::vector<Alternative> usual_alternatives(const Planner& planner, const Candidate& best) {
  const ModelSpec& spec = planner.workload().spec();
  const Profile& profile = planner.profile();
  const int ranks = profile.rank_count();
  if (ranks == 1) {
    return {};
  }
  const int tensor = parallel::largest_tensor_degree(spec, std::ranges::min(profile.node_sizes()));
  const int nodes = static_cast<int>(profile.nodes.size());
  int stages = std::min({nodes > 1 ? nodes : ranks,
                         std::max(2, (spec.block_count() - 2) / least_layers_per_stage), most_usual_stages});
  while (ranks % stages != 0) {
    --stages;
  }
  std::vector<std::pair<std::string, parallel::PlanConstraints>> usual = {
      {"Plain data parallelism", {.data = ranks, .zero = 0}}, {"ZeRO-3", {.data = ranks, .zero = 3}}};
  if (stages > 1) {
    usual.push_back(
        {fmt::format("A pipeline of {}", stages), {.data = ranks / stages, .tensor = 1, .pipeline = stages}});
  }
  if (tensor > 1) {
    usual.push_back({fmt::format("A tensor degree of {}", tensor),
                     {.data = ranks / tensor, .tensor = tensor, .pipeline = 1}});
  }

  if (const int expert =
          std::gcd(std::ranges::min(profile.node_sizes()), static_cast<int>(spec.expert_count()));
      !spec.expert_layers.empty() && expert > 1) {
    usual.push_back({fmt::format("An expert degree of {}", expert), {.data = ranks, .expert = expert}});
  }

  constexpr double effort = 0.1;  // These plans are only for comparison.
  std::vector<Alternative> alternatives;
  for (auto& [name, constraints] : usual) {
    constraints.schedule = parallel::Schedule::one_f_one_b;
    constraints.zero_group = 0;
    constraints.context = 1;
    constraints.expert = constraints.expert.value_or(1);
    constraints.sequence_parallel = constraints.selective_recompute = false;
    const std::optional<Planner> pinned = planner.without_stage_degrees().with_constraints(constraints);
    if (!pinned) {
      continue;
    }
    const std::vector<Candidate> found = pinned->search(1, effort);
    const Candidate other = found.empty() ? pinned->lowest_memory() : found.front();
    const bool is_better =
        other.fits() &&
        planner.goal().score(other) < (1 - least_difference_percent / 100) * planner.goal().score(best);
    alternatives.push_back({name, other,
                            is_better && planner.constraints().constrains()
                                ? fmt::format("would be better, at {} a step, but [parallel] rules it out",
                                              format_seconds(other.seconds()))
                                : verdict_on(other, best, planner.goal())});
  }
  return alternatives;
}

}  // namespace braid::planner
