#include "runtime/autotune/plan_controller.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "parallel/comm/agreement.h"
#include "planner/plan_policy.h"
#include "support/statistics.h"
#include "support/stopwatch.h"
#include "support/units.h"

namespace braid {
namespace {

constexpr int64_t profiled_steps = 3;
constexpr size_t shortlist_length = 5;
constexpr size_t fallbacks = 12;

// The first choice need only beat the noise. A later one must be sure, or noise could move a job to and fro.
constexpr double least_first_gain = 0.02;
constexpr double least_later_gain = 0.08;

}  // namespace

PlanController::PlanController(const Model& model, const Job& job, const Resources& resources, Range steps,
                               Communicator& world)
    : job_(job),
      steps_(steps),
      world_(world),
      profiler_(model, job, resources, world),
      wants_snapshot_(job.checkpoint && job.checkpoint->wants_snapshot(model.device().is_gpu())) {
  if (model.device().is_gpu()) {
    spare_host_bytes_ = resources.spare_host_bytes;
  }
  plan_ahead();
}

Decision PlanController::agree(const PlanConstraints& constraints, const std::optional<Plan>& current,
                               const std::function<Choice(const Planner&)>& choose) {
  Choice choice;
  const Json told = Json::parse(ask_first_rank(world_, [&] {
    const Planner planner = profiler_.planner(constraints);
    choice = choose(planner);
    return Json{{"plan", to_json(choice.plan)},
                {"reason", choice.reason},
                {"seconds", planner.price(choice.plan).time.parts}}
        .dump();
  }));
  const Planner planner = profiler_.planner(constraints);
  const DeviceProfile& device = planner.profile().device_of(world_.rank());
  Decision decision{planner.price(plan_from(told["plan"], planner.workload().spec())), told["reason"],
                    std::move(choice.shortlist), constraints, device.memory_bytes - device.process_bytes};
  // Processors of different makes may round differently, and the watch must see the same on all.
  decision.choice.time.parts = told["seconds"];
  if (current) {
    decision.switch_bytes =
        switch_memory(planner.workload(), planner.profile(), *current, decision.choice.plan).total();
  }
  if (wants_snapshot_) {
    count_snapshot(decision, planner);
  }
  return decision;
}

// Once a prediction has proved too low, none is trusted with a snapshot.
void PlanController::count_snapshot(Decision& decision, const Planner& planner) const {
  decision.snapshot_bytes = largest_snapshot(planner.workload(), decision.choice.plan);
  if (spare_host_bytes_) {
    decision.snapshot_fits = decision.snapshot_bytes + decision.choice.memory.offloaded <= *spare_host_bytes_;
  } else if (Candidate fuller = with_snapshot(planner, decision.choice);
             fuller.fits() && !has_run_out_of_memory_) {
    decision.choice = std::move(fuller);
    decision.snapshot_fits = true;
  }
}

std::vector<Candidate> PlanController::by_preference(const Planner& planner,
                                                     std::vector<Candidate> candidates) const {
  if (wants_snapshot_ && !spare_host_bytes_) {
    prefer_plan_with_snapshot(planner, candidates);
  }
  return candidates;
}

void PlanController::plan_ahead() {
  PlanConstraints constraints = job_.parallel;
  auto next = job_.switches.begin();
  for (; next != job_.switches.end() && next->after_step <= steps_.begin; ++next) {
    constraints = next->constraints.over(constraints);
  }

  bool has_choice = false;
  together(world_, [&] { has_choice = profiler_.planner(constraints).has_choice(); });
  if (job_.switches.empty() && has_choice && steps_.size() > profiled_steps) {
    profile_after_ = steps_.begin + profiled_steps;
  }
  first_ = agree(constraints, {}, [&](const Planner& planner) -> Choice {
    if (profile_after_) {
      return {safe_start(planner).plan, "a safe start, while the first steps are profiled"};
    }
    return {by_preference(planner, planner.candidates(wants_snapshot_ ? fallbacks : 1)).front().plan,
            !has_choice               ? "the only plan that keeps [parallel] and fits"
            : profiler_.is_measured() ? "the fastest by an earlier profile"
                                      : "the fastest by estimate"};
  });

  for (Plan current = first_.choice.plan; next != job_.switches.end() && next->after_step < steps_.end;
       ++next) {
    constraints = next->constraints.over(constraints);
    replay_[next->after_step] = agree(constraints, current, [&](const Planner& planner) -> Choice {
      if (const auto choice = first_reachable(planner, current, planner.candidates(fallbacks))) {
        return {choice->plan, "as [[switch]] says"};
      }
      throw Error(
          ExitStatus::no_plan_fits,
          fmt::format("the switch after step {} is short of memory: both plans fit in {}, but moving the "
                      "state between them does not; raise parallel.memory_limit, or switch to a nearer plan",
                      next->after_step,
                      format_bytes(planner.profile().device_of(0).memory_bytes +
                                   planner.profile().device_of(0).reserve_bytes)));
    });
    current = replay_[next->after_step].choice.plan;
  }
}

std::optional<double> PlanController::observe(double step_seconds, std::optional<double> update_seconds) {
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
  // A look costs a few steps' time, which the last few could not repay.
  const bool is_advised = advice_ != StepTimeMonitor::Advice::keep_plan && steps_.end - step > profiled_steps;
  return replay_.contains(step) || step == profile_after_ || is_advised;
}

Decision PlanController::decide(int64_t step, const Plan& current) {
  if (const auto replayed = replay_.extract(step)) {
    return replayed.mapped();
  }
  std::erase(proven_, current);
  proven_.push_back(current);
  if (!profile_after_) {
    return replan(step, current);
  }

  profile_after_.reset();
  // Early steps are still preparing kernels and touching memory, so the fastest is the most like later ones.
  const double seconds = std::ranges::min(first_steps_);
  profiler_.measure(current, seconds,
                    first_updates_.empty() ? std::nullopt : std::optional(median(first_updates_)));
  Decision decision = choose_from_profile(step, current, "", least_first_gain);
  is_monitoring_ = true;
  monitor_.restart({decision.choice.plan != current ? std::optional(seconds) : std::nullopt,
                    decision.choice.seconds(), profiler_.has_stragglers(), 1 + seconds});
  return decision;
}

Decision PlanController::replan(int64_t step, const Plan& current) {
  const bool proved_slower =
      std::exchange(advice_, StepTimeMonitor::Advice::keep_plan) == StepTimeMonitor::Advice::roll_back;
  const double seconds = monitor_.recent_seconds();
  const Stopwatch replanning;
  const std::optional<std::string> news = profiler_.check_ranks(current, seconds);
  profiler_.update(current, seconds);
  const double replan_seconds = largest_of(world_, {replanning.seconds()})[0];

  Decision decision;
  const bool goes_back = proved_slower && !news && proven_.size() > 1;
  if (goes_back) {
    rejected_.push_back(current);
    profiler_.discard_cached_profile();
    decision = agree(job_.parallel, current, [&](const Planner& planner) -> Choice {
      const Plan& before = proven_[proven_.size() - 2];
      if (!first_reachable(planner, current, {planner.price(before)})) {
        return {current,
                "staying, though this plan has proved slower, as the way back does not fit in memory"};
      }
      return {before, fmt::format("going back, as the new plan has proved slower, at {} a step",
                                  format_seconds(seconds))};
    });
  } else {
    decision = choose_from_profile(step, current, news ? *news + "; " : "", least_later_gain);
  }

  const bool moves = decision.choice.plan != current && !goes_back;
  if (moves && std::ranges::count(proven_, decision.choice.plan) > 0) {
    monitor_.back_off();
  }
  monitor_.restart({moves ? std::optional(seconds) : std::nullopt,
                    moves ? std::optional(decision.choice.seconds()) : std::nullopt,
                    profiler_.has_stragglers(), replan_seconds});
  return decision;
}

Decision PlanController::choose_from_profile(int64_t step, const Plan& current, const std::string& cause,
                                             double least_gain) {
  return agree(job_.parallel, current, [&](const Planner& planner) -> Choice {
    const Candidate running = planner.price(current);
    std::vector<Candidate> candidates = planner.search(fallbacks);
    std::erase_if(candidates, [&](const Candidate& candidate) {
      return candidate.plan == current || candidate.plan.ranks() < current.ranks() ||
             std::ranges::count(rejected_, candidate.plan) > 0;
    });
    candidates.insert(std::ranges::lower_bound(candidates, running.seconds(), {}, &Candidate::seconds),
                      running);
    const Candidate best =
        first_reachable(planner, current, by_preference(planner, candidates)).value_or(running);
    candidates.resize(std::min(candidates.size(), shortlist_length));
    if (is_switch_worthwhile(planner, running, best, steps_.end - step, least_gain)) {
      return {best.plan,
              fmt::format("{}predicted to be {:.0f}% faster", cause,
                          100 * (running.seconds() / best.seconds() - 1)),
              candidates};
    }
    return {current,
            cause + (best.plan != current ? "staying, as a switch would gain too little"
                                          : "staying on the fastest plan"),
            candidates};
  });
}

bool PlanController::needs_dry_run(const Decision& decision) const {
  return std::ranges::count(proven_, decision.choice.plan) == 0 &&
         (has_run_out_of_memory_ || is_near_limit(decision.choice));
}

Decision PlanController::fall_back(const Decision& failed, int rank, bool state_has_moved) {
  has_run_out_of_memory_ = true;
  const Plan& plan = failed.choice.plan;
  if (failed.choice.memory.snapshot > 0) {
    Decision unburdened = agree(failed.constraints, {}, [&](const Planner& /*planner*/) -> Choice {
      return {plan, failed.reason, failed.shortlist};
    });
    unburdened.switch_bytes = failed.switch_bytes;
    return unburdened;
  }
  rejected_.push_back(plan);
  Decision decision = agree(
      failed.constraints, state_has_moved ? std::optional(plan) : std::nullopt,
      [&](const Planner& planner) -> Choice {
        const std::vector<Candidate> smaller = plans_with_less_memory(planner, failed.choice);
        std::optional<Candidate> choice = smaller.empty() ? std::nullopt : std::optional(smaller.front());
        if (state_has_moved) {
          choice = first_reachable(planner, plan, smaller);
        }
        if (!proven_.empty()) {
          const Candidate proven = planner.price(proven_.back());
          if (!choice || choice->seconds() > proven.seconds()) {
            choice = proven;
          }
        }
        if (choice) {
          return {choice->plan,
                  fmt::format("a retreat, as rank {} ran out of memory rehearsing {}", rank, to_string(plan)),
                  failed.shortlist};
        }
        throw Error(
            ExitStatus::no_plan_fits,
            fmt::format("no plan fits in memory: rank {} ran out while rehearsing {}, which was predicted to "
                        "take {} of {}, and nothing leaner is open to the planner.\n  Add ranks or memory, "
                        "leave more of [parallel] to the planner, or shrink the model or model.sequence.",
                        rank, to_string(plan), format_bytes(failed.choice.fullest.total()),
                        format_bytes(failed.choice.fullest.limit)));
      });
  monitor_.restart({.predicted_seconds = decision.choice.seconds(),
                    .has_straggler = profiler_.has_stragglers(),
                    .replan_seconds = 1 + decision.choice.seconds()});
  return decision;
}

}  // namespace braid
