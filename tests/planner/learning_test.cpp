// Learning from steps. Their times are made up, so no real clock matters.
#include <nlohmann/json.hpp>

#include "planner/json.h"
#include "planner/plan_trials.h"
#include "planner/planning.h"
#include "planner/step_time_monitor.h"
#include "support/random.h"

namespace braid::planner {
namespace {

// A run in which each plan's real time differs from its simulated one, on machines that drift.
struct MadeUpRun {
  MadeUpRun(const Planner& run_planner, int seed, int64_t steps)
      : planner(run_planner), key(seed), steps_left(steps), running(planner.candidates(1).front()) {
    contenders = PlanPolicy(/*wants_snapshot=*/false, std::nullopt).contenders(planner, running.plan);
    trials.enter(contenders, running, {});
    trials.start_turn({.choice = running}, 0);
    level = 1 / (real_seconds(running) / running.seconds());
  }

  double real_seconds(const Candidate& candidate) const {
    const parallel::Plan& plan = candidate.plan;
    return candidate.seconds() * std::exp(0.04 * key.with(plan.data).with(plan.tensor).normal() +
                                          0.03 * key.with("shape").with(plan.micro_batch).normal());
  }

  double best_seconds() const {
    double best = INFINITY;
    for (const Contender& contender : contenders) {
      best = std::min(best, real_seconds(contender.candidate));
    }
    return best;
  }

  // One step in twenty is disturbed.
  void step() {
    const RandomKey own = key.with("step").with(steps_left--);
    level *= std::exp(0.005 * own.with("drift").normal());
    if (own.with("neighbour").below(15) == 0) {
      level *= neighbour_slowdown;
      neighbour_slowdown = 1 / neighbour_slowdown;
    }
    trials.observe(real_seconds(running) * level * std::exp(0.02 * own.normal()) *
                   (own.with("spike").below(20) == 0 ? 2 : 1));
    if (!trials.is_turn_over()) {
      return;
    }
    if (const std::optional<ProposedPlan> next = trials.choose_after_turn(planner, steps_left)) {
      running = planner.price(next->plan);
      last = next->reason;
      paused_steps += 0.5;
      trials.start_turn({.choice = running, .cause = last.cause}, 0.5 * running.seconds());
    }
  }

  const Planner& planner;
  RandomKey key;
  int64_t steps_left;
  Candidate running;
  std::vector<Contender> contenders;
  PlanTrials trials;
  DecisionReason last;
  double level = 1;
  double neighbour_slowdown = 1;  // Of a process that starts and stops at random.
  double paused_steps = 0;
};

TEST_F(Planning, TrialsFindThePlanThatIsReallyFastest) {
  const Planner planner(workload_, ideal(2), {});
  double first_regrets = 0;
  double regrets = 0;
  constexpr int runs = 12;
  for (int seed = 0; seed < runs; ++seed) {
    MadeUpRun run(planner, seed, 10'000);
    first_regrets += run.real_seconds(run.running) / run.best_seconds() - 1;
    for (int step = 0; step < 300; ++step) {
      run.step();
    }
    EXPECT_EQ(run.last.cause, DecisionCause::fastest_in_trials) << seed;
    EXPECT_NEAR(run.trials.model().seconds(run.running) / run.real_seconds(run.running) / run.level, 1, 0.05)
        << seed;
    regrets += run.real_seconds(run.running) / run.best_seconds() - 1;
  }
  EXPECT_GT(first_regrets / runs, 0.03);
  EXPECT_LT(regrets / runs, 0.01);
}

TEST_F(Planning, TrialsAreNotMisledByAProcessThatStartsAndStops) {
  const Planner planner(workload_, ideal(2), {});
  double regrets = 0;
  constexpr int runs = 30;
  for (int seed = 0; seed < runs; ++seed) {
    MadeUpRun run(planner, seed, 5'000);
    run.neighbour_slowdown = 1.2;
    for (int step = 0; step < 300; ++step) {
      run.step();
    }
    regrets += run.real_seconds(run.running) / run.best_seconds() - 1;
  }
  EXPECT_LT(regrets / runs, 0.01);
}

TEST_F(Planning, TrialsLoseAtMostAFiftiethOfTheRemainingTime) {
  const Planner planner(workload_, ideal(2), {});
  for (const int64_t steps : {50, 200, 400}) {
    MadeUpRun run(planner, 1, steps);
    while (run.steps_left > 0) {
      run.step();
    }
    EXPECT_EQ(run.last.trials > 0, steps > 50);
    EXPECT_LE(run.paused_steps, 0.02 * static_cast<double>(steps) + (steps == 50 ? 0.5 : 0));
  }
}

TEST_F(Planning, WithoutTrialsAPlanThatProvesSlowerIsRolledBack) {
  const Planner planner(workload_, ideal(1), {.micro_batch = 1});
  const Candidate wasteful = planner.price(even({.recompute = 1}));
  PlanTrials trials;
  trials.enter(PlanPolicy(/*wants_snapshot=*/false, std::nullopt).contenders(planner, wasteful.plan),
               wasteful, {});
  EXPECT_EQ(trials.choose_fastest(planner, 20, 0.5).reason.cause, DecisionCause::gain_too_small);
  const ProposedPlan faster = trials.choose_fastest(planner, 20, 0.02);
  EXPECT_EQ(to_string(faster.reason), "predicted to be 33% faster");

  trials.start_turn({.choice = planner.price(faster.plan), .cause = faster.reason.cause}, 0);
  while (!trials.is_turn_over()) {
    trials.observe(2 * wasteful.seconds());
  }
  const ProposedPlan back = trials.choose_after_turn(planner, 13).value_or(faster);
  EXPECT_EQ(back.plan, wasteful.plan);
  EXPECT_EQ(back.reason.cause, DecisionCause::rolled_back);
}

TEST_F(Planning, ASwitchMustSaveMoreThanItCosts) {
  const Planner planner(workload_, ideal(2, {0, 1e4}), {.micro_batch = 1});
  const Candidate running = planner.price(even({.pipeline = 2, .recompute = 1}));
  parallel::Plan reversed = even({.pipeline = 2, .rank_order = {{1, 2}, {0, 1}}});
  PlanTrials trials;
  trials.enter({{running}, {planner.price(reversed)}}, running, {});
  EXPECT_EQ(trials.choose_fastest(planner, 1, 0).plan, running.plan);
  EXPECT_EQ(trials.choose_fastest(planner, 1'000'000, 0).plan, reversed);
}

TEST_F(Planning, AJumpInTheMachinesSpeedIsNotBlamedOnThePlan) {
  const Planner planner(workload_, ideal(2), {});
  const Candidate running = planner.price(even({.data = 2}));
  StepTimeModel model;
  model.anchor(running);
  for (const double slowdown : {1.0, 2.0}) {
    for (int step = 0; step < 6; ++step) {
      model.observe(running, slowdown * running.seconds());
    }
  }
  EXPECT_NEAR(model.level(), 2, 0.02);
  EXPECT_NEAR(model.correction(running), 1, 0.01);
}

TEST_F(Planning, WhatWasLearntIsStoredAndPartlyHoldsForOtherNodes) {
  const Profile profile = ideal(2, {0, 1e8});
  const Planner planner(workload_, profile, {});
  const Candidate first = planner.price(even({.data = 2}));
  const Candidate second = planner.price(even({.tensor = 2}));
  StepTimeModel model;
  for (int step = 0; step < 60; ++step) {
    const bool is_second = step / 3 % 2 == 1;
    model.observe(is_second ? second : first, is_second ? 1.15 * second.seconds() : first.seconds());
  }
  EXPECT_NEAR(model.correction(second) / model.correction(first), 1.15, 0.01);
  EXPECT_LT(model.deviation(first, second), StepTimeModel().deviation(first, second) / 5);
  const Candidate wider = price(workload_, ideal(4, {0, 1e8}), even({.data = 2, .tensor = 2}));
  EXPECT_GT(model.generalized().correction(wider), 1.01);
  EXPECT_GT(model.generalized().deviation(first, second), 0.04);

  Profile plain{.devices = {{.memory_bytes = 1}}, .nodes = {{}}, .ranks = {{}}};
  Json stored = Json::parse(to_text({.subject = "x", .profile = plain, .step = 7, .model = model}));
  EXPECT_EQ(parse_profile(stored.dump(), "it").model.value_or(StepTimeModel()).correction(second),
            model.correction(second));
  stored["corrections"]["covariance"][1].erase(0);
  EXPECT_TRUE(
      fails_with(ExitStatus::bad_input, {"corrections"}, [&] { parse_profile(stored.dump(), "it"); }));
}

using Advice = StepTimeMonitor::Advice;

// How many steps of these times, round and round, pass before there is any advice, and that advice.
std::pair<int, Advice> first_advice(StepTimeMonitor& monitor, const std::vector<double>& times) {
  for (int step = 0; step < 1000; ++step) {
    const double seconds = times[step % times.size()];
    if (const Advice advice = monitor.observe(seconds, seconds); advice != Advice::none) {
      return {step + 1, advice};
    }
  }
  return {1000, Advice::none};
}

TEST(StepTimeMonitor, IgnoresNoiseAndBurstsButNotALastingChange) {
  for (const auto& [seconds, advice] : {std::pair(2.0, Advice::slower), {0.7, Advice::faster}}) {
    StepTimeMonitor monitor;
    monitor.restart({.is_profile_new = true});
    EXPECT_EQ(first_advice(monitor, {9, 1, 0.9, 1.1, 1.2, 0.5, 1, 1, 3, 3, 3, 1, 1, 1, 1}).second,
              Advice::none);
    first_advice(monitor, {1});
    EXPECT_EQ(first_advice(monitor, {seconds}), std::pair(6, advice));
  }
}

TEST(StepTimeMonitor, AdvisesACheckAfterAWrongPredictionAndConfirmsAfterADozenSteps) {
  StepTimeMonitor monitor;
  monitor.restart({.is_profile_new = true});
  EXPECT_EQ(first_advice(monitor, {1.6}), std::pair(5, Advice::slower));
  monitor.restart({});
  EXPECT_EQ(first_advice(monitor, {1.6}).second, Advice::none);
  monitor.restart({.needs_confirming = true});
  EXPECT_EQ(first_advice(monitor, {1}), std::pair(12, Advice::confirm));
}

TEST(StepTimeMonitor, ChecksForARecoveryLessOftenAfterBackingOff) {
  StepTimeMonitor monitor;
  monitor.restart({.has_straggler = true, .check_seconds = 2});
  EXPECT_NEAR(first_advice(monitor, {1}).first, 100, 3);
  monitor.back_off();
  monitor.restart({.has_straggler = true, .check_seconds = 2});
  EXPECT_NEAR(first_advice(monitor, {1}).first, 200, 3);
}

}  // namespace
}  // namespace braid::planner
