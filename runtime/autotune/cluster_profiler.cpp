#include "runtime/autotune/cluster_profiler.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"
#include "planner/plan_policy.h"
#include "runtime/autotune/link_profiler.h"
#include "runtime/autotune/survey.h"
#include "runtime/optimizer/optimizer.h"
#include "support/files.h"
#include "support/statistics.h"

namespace braid {
namespace {

// The plans whose collectives are timed.
constexpr size_t plans_to_time = 8;

// A lag or a step must change by this much to count as changed.
constexpr double least_change = 1.2;

// Planning may take ten steps' time, or three seconds if that is more. Each measurement gets a part of it.
double part_of_budget(double step_seconds, double part) { return part * std::max(3.0, 10 * step_seconds); }

}  // namespace

ClusterProfiler::ClusterProfiler(const Model& model, const Job& job, const Resources& resources,
                                 Communicator& world)
    : model_(model),
      job_(job),
      world_(world),
      workload_(model.spec(), job.train.batch, moment_count(job.optimizer)),
      profile_(survey(resources, model.device().is_gpu(), model.spec().precision)),
      slowdowns_(world.size(), 1),
      subject_(profile_subject(job.model, model.spec().precision)),
      cache_(world.rank() == 0 ? job.profile_cache : std::nullopt, subject_, profile_) {
  if (const std::string text = ask_first_rank(world, [&] { return cache_.read(); }); !text.empty()) {
    const Profile cached = parse_profile(text, "the cached profile").profile;
    adopt_device_times(profile_, cached);
    for (size_t node = 0; node < std::min(profile_.nodes.size(), cached.nodes.size()); ++node) {
      profile_.nodes[node].inside = cached.nodes[node].inside;
      profile_.nodes[node].network = cached.nodes[node].network;
    }
    profile_.collectives = cached.collectives;
  }
  measure_processes(profile_, model.device(), /*has_run=*/false, world);
}

// Its memory is the least that any working rank has beside its state.
ProfilingBudget ClusterProfiler::profiling_budget(const Plan& current, double seconds) const {
  const Profile limited = planner({.memory_limit = job_.parallel.memory_limit}).profile();
  const Layout layout(model_.spec(), current);
  int64_t spare = std::numeric_limits<int64_t>::max();
  for (const int rank : current.working_ranks()) {
    const DeviceProfile& device = limited.device_of(rank);
    const int64_t room = device.memory_bytes - device.process_bytes;
    spare = std::min(spare, room - allocator_slack(room) - state_bytes(workload_, layout, rank));
  }
  // A GPU's allocator refuses to pass the limit, and a measurement is not worth that risk.
  return {model_.device().is_gpu() ? spare / 4 * 3 : spare, seconds, current.working_ranks()};
}

// A job that recovers often must not pause each time to measure what it already knows. A slow node or link
// among those that have joined shows in the step.
bool ClusterProfiler::cached_profile_suffices(const Plan& current, double step_seconds) const {
  if (!job_.start.generation.job_has_begun || !is_measured()) {
    return false;
  }
  return !on_any_rank(world_, step_seconds > least_change * planner(job_.parallel).price(current).seconds());
}

void ClusterProfiler::measure(const Plan& current, double step_seconds,
                              std::optional<double> update_seconds) {
  if (cached_profile_suffices(current, step_seconds)) {
    match_measured_step(profile_, slowdowns_, workload_, current, step_seconds);
    return measure_processes(profile_, model_.device(), /*has_run=*/true, world_);
  }
  measure_blocks(profile_, model_, planner(job_.parallel),
                 profiling_budget(current, part_of_budget(step_seconds, 0.35)), world_);
  measure_updates(current, update_seconds);
  // Ranks that outnumber the cores move among them, and a brief look would mistake that for a lag.
  if (largest_of(world_, {profile_.oversubscription(world_.rank())})[0] <= 1) {
    slowdowns_ = measure_slowdowns(
        profile_, model_, planner(job_.parallel),
        profiling_budget(current, std::min(0.5, part_of_budget(step_seconds, 0.04))), world_);
  }
  update(current, step_seconds);
  measure_processes(profile_, model_.device(), /*has_run=*/true, world_);
}

void ClusterProfiler::measure_updates(const Plan& current, std::optional<double> seconds) {
  const auto all = gather_numbers(world_, {seconds.value_or(0) / profile_.oversubscription(world_.rank())});
  for (DeviceProfile& device : profile_.devices) {
    std::vector<double> times;
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (all[rank][0] > 0 && profile_.device_of(rank).name == device.name) {
        times.push_back(all[rank][0]);
      }
    }
    if (times.empty()) {
      continue;
    }
    if (current.offload) {
      // Beside the copies, the arithmetic takes next to no time.
      device.rates.host_bytes = static_cast<double>(workload_.offload_bytes()) / median(times);
    } else {
      // The gradient's norm, which is not timed, reads one number for each weight.
      device.rates.update_bytes =
          static_cast<double>(workload_.update_bytes() - workload_.master_bytes()) / median(times);
    }
  }
}

std::optional<std::string> ClusterProfiler::check_ranks(const Plan& current, double step_seconds) {
  const std::vector<double> slowdowns =
      measure_slowdowns(profile_, model_, planner(job_.parallel),
                        profiling_budget(current, std::clamp(step_seconds / 2, 0.25, 1.0)), world_);
  std::vector<std::string> news;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (std::max(slowdowns[rank] / slowdowns_[rank], slowdowns_[rank] / slowdowns[rank]) < least_change) {
      continue;
    }
    slowdowns_[rank] = slowdowns[rank];
    news.push_back(slowdowns[rank] > 1
                       ? fmt::format("rank {} runs at {:.0f}% of its speed", rank, 100 / slowdowns[rank])
                       : fmt::format("rank {} has recovered", rank));
  }
  constexpr size_t most_named = 3;
  if (news.size() > most_named) {
    news[most_named - 1] = fmt::format("{} more have changed", news.size() - most_named + 1);
    news.resize(most_named);
  }
  return news.empty() ? std::nullopt : std::optional(fmt::to_string(fmt::join(news, ", ")));
}

void ClusterProfiler::update(const Plan& current, double step_seconds) {
  if (world_.size() > 1) {
    measure_links(profile_, model_.device(), profiling_budget(current, 0).bytes, world_);
    std::vector<Plan> plans{current};
    const Json others = Json::parse(ask_first_rank(world_, [&] {
      Json list = Json::array();
      for (const Candidate& candidate : planner(job_.parallel).search(plans_to_time, 0.5)) {
        list.push_back(to_json(candidate.plan));
      }
      return list.dump();
    }));
    for (const Json& plan : others) {
      plans.push_back(plan_from(plan, workload_.spec()));
    }
    measure_collectives(profile_, plans, model_.device(),
                        profiling_budget(current, part_of_budget(step_seconds, 0.12)), world_);
  }
  model_.device().trim_memory();
  match_measured_step(profile_, slowdowns_, workload_, current, step_seconds);
}

std::string ClusterProfiler::save(const std::filesystem::path& file) const {
  const std::string text = to_text({subject_, profile_.with_slowdowns(slowdowns_)});
  write_text(file, text);
  return cache_.write(text);
}

}  // namespace braid
