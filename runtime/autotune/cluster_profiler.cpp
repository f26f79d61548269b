#include "runtime/autotune/cluster_profiler.h"

#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"
#include "planner/profiling.h"
#include "runtime/autotune/estimate_profile.h"
#include "runtime/autotune/link_profiler.h"
#include "support/files.h"

namespace braid::runtime {
namespace {

// The plans whose collectives are timed.
constexpr size_t plans_to_time = 8;
constexpr double shortlist_effort = 0.5;

// A rank's or a step's time must change by this factor to count as changed.
constexpr double least_change = 1.2;

// Planning may take ten steps' time, or three seconds if that is more. Each measurement gets a part of it.
constexpr double budget_steps = 10;
constexpr double least_budget_seconds = 3;
constexpr double blocks_part = 0.35;
constexpr double collectives_part = 0.12;
constexpr double slowdowns_part = 0.04;
constexpr double most_slowdowns_seconds = 0.5;

// A later check for stragglers takes half a step, within these limits.
constexpr double least_check_seconds = 0.25;
constexpr double most_check_seconds = 1;

double part_of_budget(double step_seconds, double part) {
  return part * std::max(least_budget_seconds, budget_steps * step_seconds);
}

}  // namespace

ClusterProfiler::ClusterProfiler(const Model& model, AutotuneConfig config, const Resources& resources,
                                 parallel::Communicator& world)
    : model_(model),
      config_(std::move(config)),
      world_(world),
      workload_(model.spec(), config_.batch, config_.optimizer_moments),
      profile_(survey(resources, model.device().is_gpu(), model.spec().precision)),
      slowdowns_(world.size(), 1),
      cache_(world.rank() == 0 ? config_.profile_cache : std::nullopt, config_.profile_subject, profile_) {
  if (const std::string text = ask_first_rank(world, [&] { return cache_.read(); }); !text.empty()) {
    const planner::Profile cached = planner::parse_profile(text, "the cached profile").profile;
    adopt_device_times(profile_, cached);
    for (size_t node = 0; node < std::min(profile_.nodes.size(), cached.nodes.size()); ++node) {
      profile_.nodes[node].inside = cached.nodes[node].inside;
      profile_.nodes[node].network = cached.nodes[node].network;
    }
    profile_.collectives = cached.collectives;
  }
  measure_processes(/*has_run=*/false);
}

ProfilingBudget ClusterProfiler::profiling_budget(const parallel::Plan& current, double seconds) const {
  return {.bytes = planner::spare_profiling_bytes(planner({.memory_limit = config_.constraints.memory_limit}),
                                                  current),
          .seconds = seconds,
          .ranks = current.working_ranks()};
}

// A job that recovers often must not pause each time to measure what it already knows. A slow node or link
// among those that have joined shows in the step.
bool ClusterProfiler::cached_profile_suffices(const parallel::Plan& current, double step_seconds) const {
  if (!config_.is_recovery || !is_measured()) {
    return false;
  }
  return !on_any_rank(world_,
                      step_seconds > least_change * planner(config_.constraints).price(current).seconds());
}

void ClusterProfiler::measure(const parallel::Plan& current, double step_seconds,
                              std::optional<double> update_seconds) {
  if (cached_profile_suffices(current, step_seconds)) {
    planner::match_measured_step(profile_, slowdowns_, workload_, current, step_seconds);
    measure_processes(/*has_run=*/true);
    return;
  }
  measure_blocks(profile_, model_, planner(config_.constraints),
                 profiling_budget(current, part_of_budget(step_seconds, blocks_part)), world_);
  measure_updates(current, update_seconds);
  // Ranks that outnumber the cores move among them, and a brief measurement would mistake that for a
  // straggler.
  if (largest_of(world_, {profile_.oversubscription(world_.rank())})[0] <= 1) {
    slowdowns_ = measure_slowdowns(
        profile_, model_, planner(config_.constraints),
        profiling_budget(current,
                         std::min(most_slowdowns_seconds, part_of_budget(step_seconds, slowdowns_part))),
        world_);
  }
  update(current, step_seconds);
  measure_processes(/*has_run=*/true);
}

void ClusterProfiler::measure_updates(const parallel::Plan& current, std::optional<double> seconds) {
  std::vector<double> by_rank;
  by_rank.reserve(world_.size());
  for (const auto& theirs :
       gather_numbers(world_, {seconds.value_or(0) / profile_.oversubscription(world_.rank())})) {
    by_rank.push_back(theirs[0]);
  }
  planner::set_update_rates(profile_, workload_, current.offload, by_rank);
}

void ClusterProfiler::measure_processes(bool has_run) {
  const double largest = largest_of(world_, {static_cast<double>(model_.device().overhead_bytes())})[0];
  planner::set_process_memory(profile_, static_cast<int64_t>(largest), has_run);
}

std::vector<planner::SpeedChange> ClusterProfiler::check_ranks(const parallel::Plan& current,
                                                               double step_seconds) {
  const std::vector<double> slowdowns = measure_slowdowns(
      profile_, model_, planner(config_.constraints),
      profiling_budget(current, std::clamp(step_seconds / 2, least_check_seconds, most_check_seconds)),
      world_);
  std::vector<planner::SpeedChange> changes;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (std::max(slowdowns[rank] / slowdowns_[rank], slowdowns_[rank] / slowdowns[rank]) < least_change) {
      continue;
    }
    slowdowns_[rank] = slowdowns[rank];
    changes.push_back({.rank = rank, .slowdown = slowdowns[rank]});
  }
  return changes;
}

void ClusterProfiler::update(const parallel::Plan& current, double step_seconds) {
  if (world_.size() > 1) {
    measure_links(profile_, model_.device(), profiling_budget(current, 0).bytes, world_);
    std::vector<parallel::Plan> plans{current};
    const planner::Json others = planner::Json::parse(ask_first_rank(world_, [&] {
      planner::Json list = planner::Json::array();
      for (const planner::Candidate& candidate :
           planner(config_.constraints).search(plans_to_time, shortlist_effort)) {
        list.push_back(planner::to_json(candidate.plan));
      }
      return list.dump();
    }));
    for (const planner::Json& plan : others) {
      plans.push_back(planner::plan_from(plan, workload_.spec()));
    }
    measure_collectives(profile_, plans, model_.device(),
                        profiling_budget(current, part_of_budget(step_seconds, collectives_part)), world_);
  }
  model_.device().trim_memory();
  planner::match_measured_step(profile_, slowdowns_, workload_, current, step_seconds);
}

std::string ClusterProfiler::save(const std::filesystem::path& file) const {
  const std::string text = planner::to_text({config_.profile_subject, profile_.with_slowdowns(slowdowns_)});
  write_text(file, text);
  return cache_.write(text);
}

}  // namespace braid::runtime
