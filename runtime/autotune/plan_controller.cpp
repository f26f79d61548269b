#include "runtime/autotune/plan_controller.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"
#include "support/statistics.h"
#include "support/stopwatch.h"

namespace braid::runtime {
namespace {

constexpr int64_t profiled_steps = 3;

// The first switch need only beat the noise. A later one must gain more, or noise could move a job back and
// forth.
constexpr double least_first_gain = 0.02;
constexpr double least_later_gain = 0.08;

// Until replanning has been timed, it is assumed to take a step and this much more.
constexpr double replan_overhead_seconds = 1;

}  // namespace

PlanController::PlanController(const Model& model, const AutotuneConfig& config, const Resources& resources,
                               Range steps, parallel::Communicator& world)
    : steps_(steps),
      world_(world),
      profiler_(model, config, resources, world),
      policy_(config.wants_snapshot,
              model.device().is_gpu() ? std::optional(resources.spare_host_bytes) : std::nullopt) {
  plan_ahead();
}

planner::Decision PlanController::agree(
    const parallel::PlanConstraints& constraints, const std::optional<parallel::Plan>& current,
    const std::function<planner::ProposedPlan(const planner::Planner&)>& choose) {
  planner::ProposedPlan choice;
  const planner::Json agreed = planner::Json::parse(ask_first_rank(world_, [&] {
    const planner::Planner planner = profiler_.planner(constraints);
    choice = choose(planner);
    return planner::Json{{"plan", planner::to_json(choice.plan)},
                         {"cause", choice.reason.cause},
                         {"reason", to_string(choice.reason)},
                         {"seconds", planner.price(choice.plan).time.parts}}
        .dump();
  }));
  const planner::Planner planner = profiler_.planner(constraints);
  const planner::DeviceProfile& device = planner.profile().device_of(world_.rank());
  planner::Decision decision{
      .choice = planner.price(planner::plan_from(agreed["plan"], planner.workload().spec())),
      .cause = agreed["cause"].get<planner::DecisionCause>(),
      .reason = agreed["reason"],
      .shortlist = std::move(choice.shortlist),
      .constraints = constraints,
      .tensor_bytes = device.memory_bytes - device.process_bytes};
  // Different processors may round differently, and every rank's monitor must see the same prediction.
  decision.choice.time.parts = agreed["seconds"];
  variable_share_ = decision.choice.time.share_that_grows_with_tokens();
  if (current) {
    decision.switch_bytes =
        planner::switch_memory(planner.workload(), planner.profile(), *current, decision.choice.plan).total();
  }
  policy_.add_snapshot(decision, planner);
  return decision;
}

// Chooses the first plan, and one for each [[switch]] that is still to come.
void PlanController::plan_ahead() {
  const std::vector<config::Switch>& switches = config().switches;
  parallel::PlanConstraints constraints = config().constraints;
  auto next = switches.begin();
  for (; next != switches.end() && next->after_step <= steps_.begin; ++next) {
    constraints = next->constraints.over(constraints);
  }

  bool has_choice = false;
  with_synced_errors(world_, [&] { has_choice = profiler_.planner(constraints).has_choice(); });
  if (switches.empty() && has_choice && steps_.size() > profiled_steps) {
    profile_after_ = steps_.begin + profiled_steps;
  }
  first_ = agree(constraints, {}, [&](const planner::Planner& planner) -> planner::ProposedPlan {
    if (profile_after_) {
      return {.plan = planner::safe_start(planner).plan,
              .reason = {.cause = planner::DecisionCause::safe_start}};
    }
    return policy_.choose_fastest(planner, profiler_.is_measured());
  });

  for (parallel::Plan current = first_.choice.plan; next != switches.end() && next->after_step < steps_.end;
       ++next) {
    constraints = next->constraints.over(constraints);
    scheduled_[next->after_step] = agree(constraints, current, [&](const planner::Planner& planner) {
      return planner::PlanPolicy::choose_scheduled(planner, current, next->after_step);
    });
    current = scheduled_[next->after_step].choice.plan;
  }
}

std::optional<double> PlanController::observe(double seconds, double work,
                                              std::optional<double> update_seconds) {
  const double step_seconds = seconds / (1 + (work - 1) * variable_share_);
  if (profile_after_) {
    first_steps_.push_back(step_seconds);
    if (update_seconds) {
      first_updates_.push_back(*update_seconds);
    }
  }
  if (std::exchange(skips_next_step_, false) || !is_monitoring_) {
    return std::nullopt;
  }
  const bool was_checked = monitor_.is_checked();
  advice_ = monitor_.observe(step_seconds);
  return !was_checked && monitor_.is_checked() ? std::optional(monitor_.recent_seconds()) : std::nullopt;
}

bool PlanController::has_decision_after(int64_t step) const {
  // Replanning costs a few steps' time, which the last few could not make up for.
  const bool is_advised =
      advice_ != planner::StepTimeMonitor::Advice::keep_plan && steps_.end - step > profiled_steps;
  return scheduled_.contains(step) || step == profile_after_ || is_advised;
}

planner::Decision PlanController::decide(int64_t step, const parallel::Plan& current) {
  if (const auto scheduled = scheduled_.extract(step)) {
    return scheduled.mapped();
  }
  policy_.record_run(current);
  if (!profile_after_) {
    return maybe_replan(step, current);
  }

  profile_after_.reset();
  // Early steps are still preparing kernels and touching memory, so the fastest is the most like later ones.
  const double seconds = std::ranges::min(first_steps_);
  profiler_.measure(current, seconds,
                    first_updates_.empty() ? std::nullopt : std::optional(median(first_updates_)));
  planner::Decision decision = agree(config().constraints, current, [&](const planner::Planner& planner) {
    return policy_.choose_from_profile(planner, current, steps_.end - step, least_first_gain);
  });
  is_monitoring_ = true;
  monitor_.restart(
      {.seconds_to_beat = decision.choice.plan != current ? std::optional(seconds) : std::nullopt,
       .predicted_seconds = decision.choice.seconds(),
       .has_straggler = profiler_.has_stragglers(),
       .replan_seconds = replan_overhead_seconds + seconds});
  return decision;
}

planner::Decision PlanController::maybe_replan(int64_t step, const parallel::Plan& current) {
  const bool proved_slower = std::exchange(advice_, planner::StepTimeMonitor::Advice::keep_plan) ==
                             planner::StepTimeMonitor::Advice::roll_back;
  const double seconds = monitor_.recent_seconds();
  const Stopwatch replanning;
  const std::vector<planner::SpeedChange> speed_changes = profiler_.check_ranks(current, seconds);
  profiler_.update(current, seconds);
  const double replan_seconds = largest_of(world_, {replanning.seconds()})[0];

  const bool rolls_back = proved_slower && speed_changes.empty() && policy_.can_roll_back();
  if (rolls_back) {
    policy_.reject(current);
    profiler_.discard_cached_profile();
  }
  planner::Decision decision = agree(config().constraints, current, [&](const planner::Planner& planner) {
    planner::ProposedPlan choice =
        rolls_back ? policy_.choose_rollback(planner, current, seconds)
                   : policy_.choose_from_profile(planner, current, steps_.end - step, least_later_gain);
    choice.reason.speed_changes = speed_changes;
    return choice;
  });

  const bool moves = decision.choice.plan != current && !rolls_back;
  if (moves && policy_.has_run(decision.choice.plan)) {
    monitor_.back_off();
  }
  monitor_.restart({.seconds_to_beat = moves ? std::optional(seconds) : std::nullopt,
                    .predicted_seconds = moves ? std::optional(decision.choice.seconds()) : std::nullopt,
                    .has_straggler = profiler_.has_stragglers(),
                    .replan_seconds = replan_seconds});
  return decision;
}

planner::Decision PlanController::fall_back(const planner::Decision& failed, int rank, bool state_has_moved) {
  policy_.record_out_of_memory();
  const parallel::Plan& plan = failed.choice.plan;
  if (failed.choice.memory.snapshot > 0) {
    planner::Decision without_snapshot =
        agree(failed.constraints, {}, [&](const planner::Planner& /*planner*/) {
          return planner::ProposedPlan{.plan = plan, .shortlist = failed.shortlist};
        });
    without_snapshot.cause = failed.cause;
    without_snapshot.reason = failed.reason;
    without_snapshot.switch_bytes = failed.switch_bytes;
    return without_snapshot;
  }
  policy_.reject(plan);
  planner::Decision decision = agree(failed.constraints, state_has_moved ? std::optional(plan) : std::nullopt,
                                     [&](const planner::Planner& planner) {
                                       return policy_.choose_fallback(planner, failed, rank, state_has_moved);
                                     });
  monitor_.restart({.predicted_seconds = decision.choice.seconds(),
                    .has_straggler = profiler_.has_stragglers(),
                    .replan_seconds = replan_overhead_seconds + decision.choice.seconds()});
  return decision;
}

}  // namespace braid::runtime
