#include "runtime/autotune/cluster_profiler.h"

#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"
#include "planner/profiling.h"
#include "runtime/autotune/estimate_profile.h"
#include "runtime/autotune/link_profiler.h"

namespace braid::runtime {
namespace {

// The plans whose collectives are timed.
constexpr size_t plans_to_time = 8;
constexpr double shortlist_effort = 0.5;

// A rank's or a step's time must change by this factor to count as changed.
constexpr double least_change = 1.2;
constexpr double least_network_change = 1.5;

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

// Only a network can change much while a job runs.
bool has_network_changed(const std::vector<planner::NodeProfile>& before,
                         const std::vector<planner::NodeProfile>& now) {
  return before.size() > 1 && !std::ranges::equal(before, now, [](const auto& a, const auto& b) {
           const auto [lower, higher] = std::minmax(a.network.bytes_per_second, b.network.bytes_per_second);
           return a.zone == b.zone && higher < least_network_change * lower;
         });
}

}  // namespace

double profiling_seconds(double step_seconds) {
  return part_of_budget(step_seconds, blocks_part + collectives_part + slowdowns_part);
}

ClusterProfiler::ClusterProfiler(const Model& model, AutotuneConfig config, const Resources& resources,
                                 parallel::Communicator& world)
    : model_(model),
      config_(std::move(config)),
      world_(world),
      workload_(model.spec(), config_.batch, config_.optimizer_moments),
      profile_(survey(resources, model.device().is_gpu(), model.spec().precision)),
      slowdowns_(world.size(), 1),
      is_suspect_(world.size()),
      cache_(world.rank() == 0 ? config_.profile_cache : std::nullopt, config_.profile_subject, profile_) {
  adopt_earlier_profile();
  nodes_as_measured_ = profile_.nodes;
  measure_processes(/*has_run=*/false);
}

// The run's own profile comes before the cache's, and only it has what trials have shown.
void ClusterProfiler::adopt_earlier_profile() {
  const std::optional<planner::StoredProfile> own =
      config_.earlier_profile
          ? latest_profile_on_nodes(*config_.earlier_profile, config_.profile_subject, profile_, world_)
          : std::nullopt;
  if (own && adopt_measurements(profile_, own->profile)) {
    has_same_nodes_ = are_laid_out_alike(profile_, own->profile);
    earlier_model_ = has_same_nodes_ || !own->model ? own->model : own->model->generalized();
  } else if (const std::string text = ask_first_rank(world_, [&] { return cache_.read(); }); !text.empty()) {
    has_same_nodes_ =
        adopt_measurements(profile_, planner::parse_profile(text, "the cached profile").profile);
  }
}

ProfilingBudget ClusterProfiler::profiling_budget(const parallel::Plan& current, double seconds) const {
  return {.bytes = planner::spare_profiling_bytes(planner({.memory_limit = config_.constraints.memory_limit}),
                                                  current),
          .seconds = seconds,
          .ranks = current.working_ranks()};
}

// A job that recovers often must not pause each time to measure what it already knows. A slow node or link
// among those that have joined shows in the step.
bool ClusterProfiler::keep_if_it_predicts(const parallel::Plan& current, double step_seconds) {
  if (!has_same_nodes_ || (!config_.is_recovery && !earlier_model_)) {
    return false;
  }
  const double slowdown = gather_numbers(world_, {step_seconds / planner({}).price(current).seconds()})[0][0];
  if (slowdown > least_change) {
    return false;
  }
  profile_ = profile_.scaled(slowdown, slowdown);
  return true;
}

std::optional<int> ClusterProfiler::measure(const parallel::Plan& current, double step_seconds,
                                            std::optional<double> update_seconds, bool keeps_blocks) {
  std::optional<int> short_rank;
  measure_updates(current, update_seconds);
  try {
    planner::Profile measured = profile_;
    for (planner::DeviceProfile& device : measured.devices) {
      if (!keeps_blocks) {
        device.blocks.clear();
        device.slowdown = 1;
      }
    }
    measure_blocks(measured, model_, planner(config_.constraints),
                   profiling_budget(current, part_of_budget(step_seconds, blocks_part)), world_);
    profile_ = std::move(measured);
    // Ranks that outnumber the cores move among them, and a brief measurement would mistake that for a
    // straggler.
    if (largest_of(world_, {profile_.oversubscription(world_.rank())})[0] <= 1) {
      check_ranks(current, std::min(most_slowdowns_seconds, part_of_budget(step_seconds, slowdowns_part)),
                  /*has_lasted=*/false);
    }
    profile_ = with_new_links(current);
    measure_likely_collectives(current, step_seconds);
  } catch (const parallel::RankOutOfMemory& error) {
    short_rank = error.rank();
  }
  match(current, step_seconds);
  return short_rank;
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

ClusterProfiler::Changes ClusterProfiler::check(const parallel::Plan& current, double step_seconds,
                                                bool are_steps_slower) {
  Changes changes;
  try {
    changes.ranks = check_ranks(
        current, std::clamp(step_seconds / 2, least_check_seconds, most_check_seconds), are_steps_slower);
    const std::vector<planner::NodeProfile> before = nodes_as_measured_;
    planner::Profile measured = with_new_links(current);
    changes.has_network_changed = has_network_changed(before, measured.nodes);
    if (changes.any()) {
      profile_ = std::move(measured);
      measure_likely_collectives(current, step_seconds);
    } else {
      nodes_as_measured_ = before;
    }
  } catch (const parallel::RankOutOfMemory&) {
    is_suspect_.assign(is_suspect_.size(), false);  // Or the same check would be due again at once.
  }
  if (changes.any()) {
    match(current, step_seconds);
  }
  model_.device().trim_memory();
  return changes;
}

std::vector<planner::SpeedChange> ClusterProfiler::check_ranks(const parallel::Plan& current, double seconds,
                                                               bool has_lasted) {
  const std::vector<double> slowdowns = measure_slowdowns(profile_, model_, planner(config_.constraints),
                                                          profiling_budget(current, seconds), world_);
  // A check of suspects finds no new ones, or noise could keep such checks going.
  const bool is_confirming = has_suspects();
  std::vector<planner::SpeedChange> changes;
  for (int rank = 0; rank < world_.size(); ++rank) {
    const double change = slowdowns[rank] / slowdowns_[rank];
    const bool is_unconfirmed = change >= least_change && !has_lasted && !is_suspect_[rank];
    is_suspect_[rank] = is_unconfirmed && !is_confirming;
    if (std::max(change, 1 / change) >= least_change && !is_unconfirmed) {
      slowdowns_[rank] = slowdowns[rank];
      changes.push_back({.rank = rank, .slowdown = slowdowns[rank]});
    }
  }
  return changes;
}

planner::Profile ClusterProfiler::with_new_links(const parallel::Plan& current) {
  planner::Profile measured = profile_;
  measure_links(measured, model_.device(), profiling_budget(current, 0).bytes, world_);
  nodes_as_measured_ = measured.nodes;
  return measured;
}

void ClusterProfiler::measure_likely_collectives(const parallel::Plan& current, double step_seconds) {
  if (world_.size() == 1) {
    return;
  }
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

void ClusterProfiler::match(const parallel::Plan& current, double step_seconds) {
  model_.device().trim_memory();
  planner::match_measured_step(profile_, slowdowns_, workload_, current, step_seconds);
  measure_processes(/*has_run=*/true);
}

}  // namespace braid::runtime
