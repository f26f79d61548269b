#include "runtime/autotune/plan_controller.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"
#include "support/statistics.h"
#include "support/stopwatch.h"

namespace braid::runtime {
namespace {

constexpr int64_t profiled_steps = 3;

// A switch that follows a profile need only beat the noise. One that follows a check of the ranks must gain
// more, or noise could move a job back and forth.
constexpr double least_profiled_gain = 0.02;
constexpr double least_later_gain = 0.08;

// At most this number of consecutive steps that overlap a save are ignored. Otherwise a trial could last for
// as long as saves follow each other.
constexpr int64_t most_hidden_steps = 4;

// Until a check of the ranks has been timed, it is assumed to take a step and this much more.
constexpr double check_overhead_seconds = 1;

}  // namespace

PlanController::PlanController(const Model& model, const AutotuneConfig& config, const Resources& resources,
                               Range steps, parallel::Communicator& world)
    : step_(steps.begin),
      end_(steps.end),
      world_(world),
      profiler_(model, config, resources, world),
      policy_(config.wants_snapshot,
              model.device().is_gpu() ? std::optional(resources.spare_host_bytes) : std::nullopt),
      trials_(profiler_.earlier_model().value_or(planner::StepTimeModel())) {
  plan_ahead();
}

planner::Decision PlanController::agree(const parallel::PlanConstraints& constraints,
                                        const std::optional<parallel::Plan>& current, const Chooser& choose) {
  planner::ProposedPlan choice;
  const planner::Json agreed = planner::Json::parse(ask_first_rank(world_, [&] {
    choice = choose(profiler_.planner(constraints));
    return planner::Json{{"plan", planner::to_json(choice.plan)}, {"cause", choice.reason.cause}}.dump();
  }));
  const planner::Planner planner = profiler_.planner(constraints);
  const planner::DeviceProfile& device = planner.profile().device_of(world_.rank());
  planner::Decision decision{
      .choice = planner.price(planner::plan_from(agreed["plan"], planner.workload().spec())),
      .cause = agreed["cause"].get<planner::DecisionCause>(),
      .reason = to_string(choice.reason),
      .trial_number = choice.reason.trials,
      .shortlist = std::move(choice.shortlist),
      .constraints = constraints,
      .tensor_bytes = device.memory_bytes - device.process_bytes};
  decision.predicted_seconds = trials_.model().lasting_seconds(decision.choice);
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
  for (; next != switches.end() && next->after_step <= step_; ++next) {
    constraints = next->constraints.over(constraints);
  }

  bool has_choice = false;
  with_synced_errors(world_, [&] { has_choice = profiler_.planner(constraints).has_choice(); });
  if (switches.empty() && has_choice && steps_left() > profiled_steps) {
    profile_after_ = step_ + profiled_steps;
  }
  first_ = agree(constraints, {}, [&](const planner::Planner& planner) -> planner::ProposedPlan {
    if (has_choice && profiler_.has_run_on_these_nodes()) {
      return policy_.choose_as_learnt(planner, trials_.model());
    }
    if (profile_after_) {
      return {.plan = planner::safe_start(planner).plan,
              .reason = {.cause = planner::DecisionCause::safe_start}};
    }
    return policy_.choose_fastest(planner, profiler_.is_measured());
  });

  for (parallel::Plan current = first_.choice.plan; next != switches.end() && next->after_step < end_;
       ++next) {
    constraints = next->constraints.over(constraints);
    scheduled_[next->after_step] = agree(constraints, current, [&](const planner::Planner& planner) {
      return planner::PlanPolicy::choose_scheduled(planner, current, next->after_step);
    });
    current = scheduled_[next->after_step].choice.plan;
  }
}

// The machines' present speed goes into the profile, so that `braid plan` and the cache have it too.
planner::StoredProfile PlanController::stored_profile() const {
  planner::StepTimeModel::State learnt = trials_.model().state();
  learnt.means.front() = 0;
  const double level = trials_.model().lasting_level();
  return {.subject = config().profile_subject,
          .profile = profiler_.profile().scaled(level, level),
          .step = step_,
          .model = planner::StepTimeModel(std::move(learnt))};
}

void PlanController::record_start(const planner::Decision& decision, double pause_seconds) {
  running_ = decision.choice;
  if (is_learning_ && world_.rank() == 0) {
    trials_.start_turn(decision, pause_seconds);
  }
}

std::optional<double> PlanController::observe(double seconds, double work,
                                              std::optional<double> update_seconds) {
  const bool is_decision_put_off = has_optional_decision();
  ++step_;
  policy_.record_run(running_.plan);
  if (is_decision_put_off) {
    return std::nullopt;
  }
  const double step_seconds = seconds / (1 + (work - 1) * running_.time.share_that_grows_with_tokens());
  if (profile_after_) {
    first_steps_.push_back(step_seconds);
    if (update_seconds) {
      first_updates_.push_back(*update_seconds);
    }
  }
  steps_beside_saves_ = std::exchange(skips_next_step_, false) ? steps_beside_saves_ + 1 : 0;
  if (!is_learning_) {
    return std::nullopt;
  }
  planner::PlanTrials::Observation observed;
  if (world_.rank() == 0 && (steps_beside_saves_ == 0 || steps_beside_saves_ > most_hidden_steps)) {
    observed = trials_.observe(step_seconds);
  }
  // Measuring and switching cost a few steps' time, which the last few could not make up for.
  Need need = Need::nothing;
  if (observed.slowdown && steps_left() > profiled_steps) {
    const bool is_monitored = steps_beside_saves_ == 0 || awaits_second_profile_;
    need = review(is_monitored ? monitor_.observe(step_seconds, *observed.slowdown)
                               : planner::StepTimeMonitor::Advice::none);
  }
  need_ = static_cast<Need>(gather_numbers(world_, {static_cast<double>(need)})[0][0]);
  return observed.checked_seconds;
}

bool PlanController::can_afford_profile() const {
  return trials_.can_afford_pause(profiling_seconds(trials_.model().seconds(running_)), steps_left());
}

PlanController::Need PlanController::review(planner::StepTimeMonitor::Advice advice) {
  using Advice = planner::StepTimeMonitor::Advice;
  if (awaits_second_profile_) {
    return advice == Advice::confirm ? Need::new_profile : Need::nothing;
  }
  if (advice == Advice::faster && can_afford_profile()) {
    return Need::new_profile;
  }
  if (advice == Advice::slower) {
    return Need::check_of_slowdown;
  }
  if (advice == Advice::confirm || advice == Advice::recheck) {
    return Need::check_of_stragglers;
  }
  proposal_ = trials_.is_turn_over()
                  ? trials_.choose_after_turn(profiler_.planner(config().constraints), steps_left())
                  : std::nullopt;
  return proposal_ ? Need::proposed_plan : Need::nothing;
}

bool PlanController::has_optional_decision() const {
  return !scheduled_.contains(step_) &&
         ((profile_after_ && step_ >= *profile_after_) || need_ != Need::nothing);
}

planner::Decision PlanController::decide() {
  if (const auto scheduled = scheduled_.extract(step_)) {
    return scheduled.mapped();
  }
  profiler_.measure_processes(/*has_run=*/true);
  const Need need = std::exchange(need_, Need::nothing);
  // Trials compare their steps with predictions that must not change in between.
  if (need != Need::proposed_plan) {
    profiler_.set_expert_loads(expert_loads_);
  }
  if (std::exchange(profile_after_, std::nullopt)) {
    // Early steps are still preparing kernels and touching memory, so the fastest is the most like later
    // ones.
    return profile_and_choose(std::ranges::min(first_steps_), /*is_first=*/true);
  }
  if (need == Need::new_profile) {
    return profile_and_choose(recent_step_seconds(), /*is_first=*/false);
  }
  if (need != Need::proposed_plan) {
    return check_and_choose(need == Need::check_of_slowdown);
  }
  return agree(config().constraints, running_.plan, [&](const planner::Planner& /*planner*/) {
    return proposal_.value_or(planner::ProposedPlan());
  });
}

// Rank 0's. It is the running plan's present step time.
double PlanController::recent_step_seconds() {
  return world_.rank() > 0
             ? 0
             : running_.seconds() * trials_.model().correction(running_) * monitor_.recent_slowdown();
}

// Rank 0's `seconds`, as the profile alone should predict them, on every rank.
double PlanController::uncorrected_seconds(double seconds, const planner::StepTimeModel& model) {
  return gather_numbers(world_, {seconds / model.correction(running_)})[0][0];
}

planner::ProposedPlan PlanController::compare_afresh(const planner::Planner& planner,
                                                     const planner::StepTimeModel& model, double least_gain) {
  trials_.enter(policy_.contenders(planner, running_.plan), planner.price(running_.plan), model);
  return trials_.choose_fastest(planner, steps_left(), least_gain);
}

planner::Decision PlanController::profile_and_choose(double step_seconds, bool is_first) {
  const Stopwatch profiling;
  planner::StepTimeModel model = is_first ? trials_.model() : planner::StepTimeModel();
  std::optional<int> short_rank;
  if (!is_first || !profiler_.keep_if_it_predicts(running_.plan, uncorrected_seconds(step_seconds, model))) {
    model = model.generalized();
    short_rank =
        profiler_.measure(running_.plan, uncorrected_seconds(step_seconds, model),
                          first_updates_.empty() ? std::nullopt : std::optional(median(first_updates_)),
                          /*keeps_blocks=*/is_first);
    first_updates_.clear();
  }
  planner::Decision decision =
      agree(config().constraints, running_.plan, [&](const planner::Planner& planner) {
        // An incomplete profile is no reason to switch, though trials may yet find one.
        planner::ProposedPlan choice = compare_afresh(planner, model, short_rank ? 1 : least_profiled_gain);
        if (short_rank) {
          choice.reason = {.cause = planner::DecisionCause::out_of_memory_in_profiling,
                           .failed_rank = *short_rank};
        }
        choice.reason.is_profile_renewed = !is_first;
        return choice;
      });
  if (world_.rank() == 0) {
    trials_.record_pause(is_first ? 0 : profiling.seconds());
    awaits_second_profile_ =
        is_first && !profiler_.earlier_model() && !config().is_recovery && can_afford_profile();
  }
  check_seconds_ = check_overhead_seconds + step_seconds;
  is_learning_ = true;
  restart_monitor(/*is_profile_new=*/true);
  return decision;
}

planner::Decision PlanController::check_and_choose(bool are_steps_slower) {
  const Stopwatch checking;
  const planner::StepTimeModel model = trials_.model().generalized();
  const ClusterProfiler::Changes changes =
      profiler_.check(running_.plan, uncorrected_seconds(recent_step_seconds(), model), are_steps_slower);
  check_seconds_ = checking.seconds();
  planner::Decision decision =
      agree(config().constraints, running_.plan, [&](const planner::Planner& planner) {
        planner::ProposedPlan choice{.plan = running_.plan,
                                     .reason = {.cause = planner::DecisionCause::nothing_changed}};
        if (changes.any()) {
          choice = compare_afresh(planner, model, least_later_gain);
          choice.reason.speed_changes = changes.ranks;
        }
        return choice;
      });
  if (decision.choice.plan != running_.plan && policy_.has_run(decision.choice.plan)) {
    monitor_.back_off();
  }
  restart_monitor(/*is_profile_new=*/decision.choice.plan != running_.plan);
  return decision;
}

void PlanController::restart_monitor(bool is_profile_new) {
  monitor_.restart({.is_profile_new = is_profile_new,
                    .needs_confirming = awaits_second_profile_ || profiler_.has_suspects(),
                    .has_straggler = profiler_.has_stragglers(),
                    .check_seconds = check_seconds_});
}

planner::Decision PlanController::fall_back(const planner::Decision& failed, int rank,
                                            const std::optional<parallel::Plan>& state_plan) {
  const parallel::Plan& plan = failed.choice.plan;
  policy_.record_out_of_memory(plan);
  if (failed.choice.memory.snapshot > 0) {
    planner::Decision without_snapshot = failed;
    without_snapshot.choice = profiler_.planner(failed.constraints).price(plan);
    without_snapshot.snapshot_fits = false;
    return without_snapshot;
  }
  trials_.withdraw(plan);
  return agree(failed.constraints, state_plan, [&](const planner::Planner& planner) {
    return policy_.choose_fallback(planner, failed, rank, state_plan,
                                   /*keeps_constraints=*/!config().switches.empty());
  });
}

}  // namespace braid::runtime
