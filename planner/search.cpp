#include "planner/search.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "planner/simulator.h"
#include "support/error.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

int64_t peak_of(const Candidate& candidate) { return candidate.memory.total(); }

template <class T>
std::vector<T> pinned_or(const std::optional<T>& pin, std::vector<T> choices) {
  return pin ? std::vector{*pin} : std::move(choices);
}

Error nothing_fits(const Candidate& nearest, const Pins& pins, int64_t limit) {
  const bool constrained =
      pins.data || pins.tensor || pins.pipeline || pins.zero || pins.micro_batch || pins.recompute;
  return {ExitStatus::no_plan_fits,
          fmt::format("no plan fits in memory on {}: each may use {} ({}), and the leanest plan needs {}, "
                      "which is {} short.\n"
                      "  That plan is {}.\n  It takes: {}.\n  Add ranks or memory, {}or shrink the model or "
                      "model.sequence.",
                      counted(nearest.plan.ranks(), "rank"), format_bytes(limit),
                      pins.memory_limit ? pins.subject("memory_limit")
                                        : "its share of the node; see parallel.memory_limit",
                      format_bytes(peak_of(nearest)), format_bytes(peak_of(nearest) - limit),
                      to_string(nearest.plan), to_string(nearest.memory),
                      constrained ? "leave more of [parallel] to the planner, " : "")};
}

}  // namespace

std::vector<int> balanced_stage_blocks(const std::vector<double>& costs, int stages) {
  const auto blocks = static_cast<int>(costs.size());
  std::vector<double> before(blocks + 1, 0);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);

  // For the first `end` blocks on `stage + 1` stages: the dearest stage, and where the last one starts.
  using Best = std::pair<double, int>;
  std::vector best(stages, std::vector<Best>(blocks + 1, {std::numeric_limits<double>::infinity(), 0}));
  for (int end = 1; end <= blocks; ++end) best[0][end] = {before[end], 0};
  for (int stage = 1; stage < stages; ++stage) {
    for (int end = stage + 1; end <= blocks; ++end) {
      for (int start = stage; start < end; ++start) {
        const double dearest = std::max(best[stage - 1][start].first, before[end] - before[start]);
        if (dearest <= best[stage][end].first) best[stage][end] = {dearest, start};
      }
    }
  }
  std::vector<int> counts(stages);
  for (int stage = stages - 1, end = blocks; stage >= 0; end -= counts[stage--]) {
    counts[stage] = end - best[stage][end].second;
  }
  return counts;
}

Planner::Planner(const ModelSpec& spec, Workload workload, Pins pins, int ranks, int64_t memory_limit)
    : spec_(&spec),
      workload_(workload),
      pins_(std::move(pins)),
      degrees_(possible_degrees(spec, pins_, ranks)),
      limit_(pins_.memory_limit.value_or(memory_limit)) {}

Candidate Planner::price(const Plan& plan, const Profile& profile) const {
  const Layout layout(*spec_, plan);
  return {plan, step_seconds(layout, workload_, profile), step_memory(layout, workload_)};
}

std::vector<int64_t> Planner::micro_batch_choices(const Plan& plan) const {
  const int64_t share = ceil_div(workload_.batch, plan.data);
  std::set<int64_t> sizes{share};
  for (int64_t bound = 1; bound < share; bound *= 2) sizes.insert(ceil_div(share, ceil_div(share, bound)));
  return pinned_or(pins_.micro_batch, {sizes.begin(), sizes.end()});
}

std::vector<std::vector<int>> Planner::cut_choices(const Plan& plan, const Profile& profile) const {
  if (pins_.stage_blocks) return {*pins_.stage_blocks};
  std::set<std::vector<int>> cuts{even_stage_blocks(*spec_, plan.pipeline)};
  const bool all_pinned = degrees_.size() == 1 && pins_.zero && pins_.micro_batch && pins_.recompute;
  if (plan.pipeline > 1 && !all_pinned) {
    std::vector<double> seconds;
    std::vector<double> weights;
    for (int block = 0; block < spec_->block_count(); ++block) {
      const PassSeconds passes =
          profile.block_seconds(*spec_, block, {plan.largest_micro_batch(workload_.batch), {0, plan.tensor}});
      seconds.push_back(passes.forward + passes.backward);
      int64_t elements = 0;
      for (const int bucket : spec_->blocks[block].buckets) elements += bucket_elements(*spec_, bucket, {});
      weights.push_back(static_cast<double>(elements));
    }
    cuts.insert(
        {balanced_stage_blocks(seconds, plan.pipeline), balanced_stage_blocks(weights, plan.pipeline)});
  }
  return {cuts.begin(), cuts.end()};
}

std::vector<Plan> Planner::variants(const Plan& degrees, const Profile& profile) const {
  std::vector<Plan> plans;
  Plan plan = degrees;
  for (const int64_t micro_batch : micro_batch_choices(degrees)) {
    plan.micro_batch = micro_batch;
    for (const std::vector<int>& cuts : cut_choices(plan, profile)) {
      plan.stage_blocks = cuts;
      for (const int zero : pinned_or(pins_.zero, plan.data > 1 ? std::vector{0, 1, 2, 3} : std::vector{0})) {
        plan.zero = zero;
        plans.push_back(plan);
      }
    }
  }
  return plans;
}

std::pair<std::vector<Candidate>, Candidate> Planner::search(const Profile& profile, int64_t limit) const {
  std::vector<Candidate> fitting;
  std::optional<Candidate> leanest;
  for (const Plan& degrees : degrees_) {
    for (Plan& plan : variants(degrees, profile)) {
      // Recompute only ever costs time, so a plan takes the least that makes it fit.
      for (const double recompute : pinned_or(pins_.recompute, {0.0, 0.25, 0.5, 0.75, 1.0})) {
        plan.recompute = recompute;
        const Layout layout(*spec_, plan);
        const MemoryUse memory = step_memory(layout, workload_);
        if (!leanest || memory.total() < peak_of(*leanest)) leanest = {plan, 0, memory};
        if (memory.total() > limit) continue;
        fitting.push_back({plan, step_seconds(layout, workload_, profile), memory});
        break;
      }
    }
  }
  std::ranges::stable_sort(fitting, {}, &Candidate::seconds);
  return {fitting, leanest.value_or(Candidate())};
}

std::vector<Candidate> Planner::candidates(const Profile& profile, const std::optional<Plan>& running) const {
  auto [fitting, leanest] = search(profile, limit_);
  if (running && std::ranges::count(fitting, *running, &Candidate::plan) == 0) {
    fitting.push_back(price(*running, profile));
  }
  if (fitting.empty()) throw nothing_fits(leanest, pins_, limit_);
  std::ranges::stable_sort(fitting, {}, &Candidate::seconds);
  return fitting;
}

std::vector<Candidate> Planner::leaner_than(const Candidate& failed, const Profile& profile) const {
  auto [fitting, leanest] = search(profile, workload_.process_bytes + failed.memory.tensors() / 10 * 9);
  if (fitting.empty() && leanest.memory.tensors() < failed.memory.tensors()) {
    return {price(leanest.plan, profile)};
  }
  return fitting;
}

Candidate Planner::safe_start(const std::vector<Candidate>& candidates) const {
  const auto roomy = std::ranges::find_if(candidates, [&](const Candidate& c) { return !is_near_limit(c); });
  return roomy != candidates.end() ? *roomy : std::ranges::min(candidates, {}, peak_of);
}

std::optional<Candidate> Planner::fastest_reachable(const Plan& current,
                                                    const std::vector<Candidate>& candidates) const {
  const Layout from(*spec_, current);
  for (const Candidate& candidate : candidates) {
    if (switch_memory(from, Layout(*spec_, candidate.plan), workload_) <= limit_) return candidate;
  }
  return std::nullopt;
}

bool Planner::repays_switch(const Candidate& current, const Candidate& better, int64_t steps,
                            const Profile& profile) const {
  constexpr double noise = 0.02;
  const double gain = current.seconds - better.seconds;
  const double cost = same_layout(current.plan, better.plan)
                          ? 0
                          : switch_seconds(Layout(*spec_, better.plan), workload_, profile);
  return gain > noise * current.seconds && gain * static_cast<double>(steps) > cost;
}

}  // namespace braid
