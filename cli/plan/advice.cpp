#include "cli/plan/advice.h"

#include <fmt/ranges.h>

#include "cli/plan/measured_network.h"
#include "cli/plan/models.h"
#include "config/cluster_file.h"
#include "models/families.h"
#include "models/imported/imported_model.h"
#include "models/imported/summary.h"
#include "runtime/autotune/profile_store.h"
#include "runtime/optimizer/optimizer.h"
#include "support/files.h"
#include "support/stopwatch.h"
#include "support/terminal.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::cli {
namespace {

// What is planned for.
struct PlanningTarget {
  planner::Profile profile;
  Precision precision = Precision::bf16;
  Hardware hardware = Hardware::gpu;
  std::vector<std::string> notes;
};

PlanningTarget planning_target(planner::Cluster cluster, const config::Job& job, const planner::Goal& goal) {
  const Precision usual = models::needs_fp32(job.model) ? Precision::fp32 : Precision::bf16;
  PlanningTarget target{.precision = job.train.precision.value_or(usual)};
  for (const planner::NodeGroup& group : cluster.groups) {
    const std::string& name = group.device.name;
    if ((goal.least_cost || goal.budget) && !group.price_per_hour) {
      throw bad_input(
          "the cluster's {} nodes have no price_per_hour, which --objective cost and --budget need; add it",
          name);
    }
    if (group.usable_devices() < group.devices) {
      target.notes.push_back(fmt::format(
          "host_memory is enough for only {} of each node's {} {}s, at {} for each rank",
          group.usable_devices(), group.devices, name, format_bytes(planner::host_bytes_per_rank)));
    }
    if (job.parallel.memory_limit > group.device.memory_bytes) {
      target.notes.push_back(
          fmt::format("parallel.memory_limit is more than the {}'s {}, so these plans may not fit on it",
                      name, format_bytes(group.device.memory_bytes)));
    }
    if (group.device.has_bf16) {
      continue;
    }
    target.hardware = Hardware::older_gpu;
    if (target.precision != Precision::bf16) {
      continue;
    }
    target.precision = Precision::fp16;
    if (job.train.precision) {
      target.notes.push_back(
          fmt::format(R"(the {} lacks bf16, so these plans are for train.precision = "fp16")", name));
    }
  }
  const auto has_price = [](const planner::NodeGroup& group) { return group.price_per_hour.has_value(); };
  if (!std::ranges::all_of(cluster.groups, has_price) &&
      std::ranges::any_of(cluster.links,
                          [](const planner::ClusterLink& link) { return link.price_per_gb > 0; })) {
    target.notes.emplace_back("costs leave out the nodes that have no price_per_hour");
  }
  std::erase_if(cluster.groups, [](const planner::NodeGroup& group) { return group.usable_devices() == 0; });
  if (cluster.groups.empty()) {
    throw Error(ExitStatus::no_plan_fits, "no plan fits: " + target.notes.front() + "; add host memory");
  }
  target.profile = planner::profile_of(cluster, target.precision);
  return target;
}

PlanningTarget planning_target(const std::filesystem::path& cluster_file, const config::Job& job,
                               const AdviceOptions& options) {
  std::vector<MeasuredNetwork> measured(options.netbench.size());
  std::ranges::transform(options.netbench, measured.begin(), read_netbench);
  planner::Cluster cluster =
      config::read_cluster(cluster_file, std::ranges::any_of(measured, &MeasuredNetwork::crosses_nodes));
  std::vector<std::string> notes;
  for (const auto& [crosses_nodes, rate, warnings] : measured) {
    if (std::ranges::count(measured, crosses_nodes, &MeasuredNetwork::crosses_nodes) > 1) {
      throw bad_input("--netbench names two tables measured {}; give one",
                      crosses_nodes ? "between nodes" : "within a node");
    }
    for (planner::NodeGroup& group : cluster.groups) {
      if (crosses_nodes) {
        group.network = rate;
        group.constants.network_efficiency = 1;
      } else {
        group.device.link_bandwidth = rate;
        group.constants.link_efficiency = 1;
      }
    }
    notes.push_back(fmt::format("transfers {} run at the measured {:.3g} GB/s",
                                crosses_nodes ? "between nodes" : "within a node", rate / 1e9));
    notes.insert(notes.end(), warnings.begin(), warnings.end());
  }
  PlanningTarget target = planning_target(cluster, job, options.goal);
  target.notes.insert(target.notes.end(), notes.begin(), notes.end());
  return target;
}

PlanningTarget planning_target(const config::Job& job, const AdviceOptions& options) {
  PlanningTarget target;
  if (options.cluster) {
    target = planning_target(*options.cluster, job, options);
  }
  if (!options.profile) {
    return target;
  }

  const auto subject_in = [&](Precision precision) {
    return runtime::profile_subject(job.model, precision,
                                    options.lengths.profile ? &*options.lengths.profile : nullptr);
  };
  const std::string source = options.profile->string();
  const planner::StoredProfile stored = planner::parse_profile(read_bytes(*options.profile), source);
  if (!options.cluster) {
    if (options.goal.least_cost || options.goal.budget) {
      throw bad_input("a profile has no prices; give --cluster too");
    }
    target = {.profile = stored.profile,
              .precision = job.train.precision.value_or(Precision::fp32),
              .hardware = stored.profile.is_of_gpus() ? Hardware::gpu : Hardware::cpu};
    for (const Precision precision : all_precisions) {
      if (!job.train.precision && subject_in(precision) == stored.subject) {
        target.precision = precision;
      }
    }
  }
  if (const std::string subject = subject_in(target.precision); subject != stored.subject) {
    throw bad_input("{} is of {}, but the job is {}; profile this job, or leave --profile out", source,
                    stored.subject, subject);
  }
  if (!options.cluster) {
    return target;
  }
  const int adopted = runtime::adopt_device_times(target.profile, stored.profile);
  if (adopted == 0) {
    throw bad_input(
        "{} was measured on {}, which the cluster does not have; leave out --profile or --cluster", source,
        stored.profile.devices.front().name);
  }
  if (adopted < std::ssize(target.profile.devices)) {
    target.notes.emplace_back("the profile covers only some of the cluster's devices");
  }
  return target;
}

int64_t tokens_per_sample(const config::Job& job, const ModelSpec& spec) {
  return spec.lengths ? std::llround(spec.lengths->mean_tokens(Stream::input)) : job.model.sequence;
}

std::string heading_of(const config::Job& job, const ModelSpec& spec, const planner::Profile& profile) {
  std::map<std::string, int> counts;
  for (int rank = 0; rank < profile.rank_count(); ++rank) {
    ++counts[profile.device_of(rank).name];
  }
  std::vector<std::string> devices;
  devices.reserve(counts.size());
  for (const auto& [name, count] : counts) {
    devices.push_back(fmt::format("{} x {}", format_count(count), name));
  }
  const int64_t trained = spec.trained_parameter_count();
  return fmt::format(
      "{} ({}{}) in {}, batch {}{}, on {} in {}", models::model_name(job.model),
      counted(spec.parameter_count(), "parameter"),
      trained < spec.parameter_count() ? fmt::format(", {} trained", format_count(trained)) : "",
      name_of(spec.precision), format_count(job.train.batch),
      job.model.sequence > 0
          ? fmt::format(" x {} tokens{}", format_count(tokens_per_sample(job, spec)),
                        tokens_per_sample(job, spec) != job.model.sequence ? " on average" : "")
          : "",
      fmt::join(devices, " and "),
      counted(std::ssize(profile.nodes), "node") +
          (profile.zone_count() > 1 ? " and " + counted(profile.zone_count(), "zone") : ""));
}

// A line on standard error after each second of searching.
planner::SearchListener progress_notices() {
  struct Progress {
    Stopwatch since_start;
    int64_t seconds_shown = 0;
    int64_t plans = 0;
  };
  return [progress = std::make_shared<Progress>()] {
    ++progress->plans;
    if (const auto seconds = static_cast<int64_t>(progress->since_start.seconds());
        std::exchange(progress->seconds_shown, seconds) < seconds) {
      print_error(
          fmt::format("Searching: {} simulated in {} s\n", counted(progress->plans, "plan"), seconds));
    }
  };
}

void require_goal_met(const planner::Goal& goal, const planner::Candidate& nearest) {
  const double overrun = goal.overrun(nearest.seconds(), nearest.price_per_hour);
  if (overrun <= 1) {
    return;
  }
  const std::string cost =
      goal.budget ? fmt::format(" and costs {:.2f}", goal.cost_of(nearest.seconds(), nearest.price_per_hour))
                  : "";
  throw Error(ExitStatus::no_plan_fits,
              fmt::format("no plan keeps {}: the nearest takes {}{}, which is {:.0f}% over.\n  That plan is "
                          "{}.\n  What would help: allowing that much more; or at most {}; or {} devices.",
                          goal.budget && goal.deadline_seconds ? "both the budget and the deadline"
                          : goal.budget                        ? "the budget"
                                                               : "the deadline",
                          format_clock(goal.seconds_of(nearest.seconds())), cost,
                          std::ceil(100 * (overrun - 1)), to_string(nearest.plan),
                          counted(static_cast<int64_t>(static_cast<double>(goal.steps) / overrun), "step"),
                          goal.budget ? "cheaper" : "more or faster"));
}

}  // namespace

void advise(const config::JobFile& file, const AdviceOptions& options) {
  config::Job job = file.provisional();
  planner::Goal goal = options.goal;
  if ((goal.budget || goal.deadline_seconds) && !job.train.steps) {
    throw bad_input(
        "--budget and --deadline are for the whole job, whose length is not known; set train.steps");
  }
  goal.steps = job.train.steps.value_or(1);
  PlanningTarget target = planning_target(job, options);
  const int ranks = target.profile.rank_count();
  const config::ResolvedJob resolved =
      file.resolve({.ranks = ranks, .first_ranks = ranks, .may_change = true});
  job = resolved.job;
  for (const auto* remarks : {&resolved.warnings, &resolved.notes}) {
    target.notes.insert(target.notes.end(), remarks->begin(), remarks->end());
  }
  if (job.model.imported) {
    std::ranges::copy(models::parallelism_summary(job.model.imported->graph),
                      std::back_inserter(target.notes));
  }
  if (options.lengths.note) {
    target.notes.push_back(*options.lengths.note);
  }
  const Stopwatch searching;
  const auto spec = spec_for(job.model, target.precision, target.hardware, options.lengths.profile,
                             job.train.beta_if_dpo());
  const planner::Workload workload(*spec, job.train.batch, runtime::moment_count(job.optimizer));
  planner::Planner planner(workload, target.profile, job.parallel,
                           options.cluster ? planner::Planner::Mode::advise : planner::Planner::Mode::run,
                           goal);
  planner.set_listener(progress_notices());

  Advice advice{.heading = heading_of(job, *spec, target.profile),
                .notes = target.notes,
                .plans = planner.candidates(options.count),
                .goal = goal,
                .has_steps = job.train.steps.has_value(),
                .tokens = job.train.batch * tokens_per_sample(job, *spec),
                .samples = job.train.batch,
                .devices = target.profile.rank_count()};
  const planner::Candidate best = advice.plans.front();
  require_goal_met(goal, best);
  advice.compares_with_uniform = !best.plan.stage_tensor.empty() && !job.parallel.stage_tensor;
  if (advice.compares_with_uniform) {
    advice.best_uniform = planner::best_uniform_plan(planner, advice.plans, options.count);
  }
  std::erase_if(advice.plans, [&](const planner::Candidate& other) {
    return goal.overrun(other.seconds(), other.price_per_hour) > 1;
  });
  for (const planner::Candidate& other : advice.plans) {
    advice.switch_bytes.push_back(
        planner::switch_memory(workload, planner.profile(), best.plan, other.plan).total());
  }
  if (planner.has_choice()) {
    advice.alternatives = planner::usual_alternatives(planner, best);
  }
  advice.search_seconds = searching.seconds();
  if (options.trace) {
    write_text(*options.trace,
               planner::trace_text(planner::step_timelines(workload, planner.profile(), best.plan)));
  }
  print(options.as_json ? advice_json(advice) : advice_text(advice));
}

}  // namespace braid::cli
