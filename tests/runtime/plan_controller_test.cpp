// The controller is told what each step took, so no real step's time matters.
#include "helpers.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/in_process.h"
#include "runtime/trainer.h"
#include "support/files.h"

namespace braid::runtime {
namespace {

using planner::DecisionCause;

struct ControlledRun {
  ControlledRun(const config::Job& job, parallel::Communicator& host, Range steps)
      : placement(place_ranks(config::DeviceChoice::cpu, host)),
        resources(claim_resources(placement)),
        model(models::build_model(job.model, Precision::fp64)),
        controller(*model,
                   autotune_config(job, *model, /*is_recovery=*/false, /*is_resumed=*/steps.begin > 0),
                   resources, steps, *placement.world),
        decision(controller.first_decision()) {
    controller.record_start(decision, 0);
  }

  // Whether a decision has come within `steps` steps.
  bool decides_within(int steps, double seconds, double work = 1) {
    for (; steps > 0 && !controller.has_decision(); --steps) {
      controller.observe(seconds, work, {});
    }
    if (!controller.has_decision()) {
      return false;
    }
    decision = controller.decide();
    controller.record_start(decision, 0);
    return true;
  }

  // Every plan takes 1 s.
  void settle() {
    while (decides_within(20, 1) && decision.cause != DecisionCause::fastest_in_trials) {
    }
  }

  DeviceAssignment placement;
  Resources resources;
  std::unique_ptr<Model> model;
  PlanController controller;
  planner::Decision decision;
};

struct PlanControl : testing::Test {
  config::Job job = awkward_job("gpt2");
  const std::unique_ptr<parallel::Communicator> host = parallel::single_rank_group();
};

TEST_F(PlanControl, TakesNoRunOfLongBatchesForASlowdown) {
  job.parallel.recompute = 0;
  ControlledRun run(job, *host, {0, 10'000});
  run.settle();
  EXPECT_FALSE(run.decides_within(20, 1));
  EXPECT_FALSE(run.decides_within(50, 2, 2));
  EXPECT_TRUE(run.decides_within(50, 2));
  EXPECT_EQ(run.decision.cause, DecisionCause::nothing_changed);
}

TEST_F(PlanControl, OnlyALongRunProfilesASecondTime) {
  for (const int64_t steps : {100, 10'000}) {
    ControlledRun run(job, *host, {0, steps});
    ASSERT_TRUE(run.decides_within(3, 1));
    run.decides_within(13, run.decision.choice.seconds());
    EXPECT_EQ(run.decision.reason.starts_with("profiled again"), steps > 100) << run.decision.reason;
  }
}

TEST_F(PlanControl, ProfilesAgainOnceALongDisturbanceHasEnded) {
  ControlledRun run(job, *host, {0, 10'000});
  run.settle();
  ASSERT_TRUE(run.decides_within(20, 0.5));
  EXPECT_TRUE(run.decision.reason.starts_with("profiled again")) << run.decision.reason;
  EXPECT_LT(run.decision.choice.seconds(), 0.55);
}

TEST_F(PlanControl, AResumeStartsOnThePlanThatTrialsChose) {
  const Scratch folder;
  job.output_dir = folder / "";
  ControlledRun first(job, *host, {0, 10'000});
  first.settle();
  // As if trials had shown half the batch at a time to be by far the fastest.
  const planner::Planner planner = first.controller.profiler().planner({});
  const planner::Candidate whole = planner.price({.micro_batch = 11, .stage_blocks = {7}});
  const planner::Candidate halves = planner.price({.micro_batch = 6, .stage_blocks = {7}});
  planner::StoredProfile stored = first.controller.stored_profile();
  planner::StepTimeModel& model = stored.model.emplace();
  for (int step = 0; step < 60; ++step) {
    if (step % 3 == 0) {
      model.interrupt(1);
    }
    model.observe(step / 3 % 2 == 0 ? whole : halves,
                  step / 3 % 2 == 0 ? whole.seconds() : whole.seconds() / 4);
  }
  write_text(folder / profile_file, to_text(stored));

  const ControlledRun resumed(job, *host, {500, 10'000});
  EXPECT_EQ(resumed.decision.cause, DecisionCause::fastest_as_learnt);
  EXPECT_EQ(resumed.decision.choice.plan, halves.plan);
  EXPECT_EQ(ControlledRun(job, *host, {0, 10'000}).decision.cause, DecisionCause::safe_start);

  write_text(folder / profile_file, "{");
  EXPECT_EQ(ControlledRun(job, *host, {500, 10'000}).decision.cause, DecisionCause::safe_start);
}

TEST(ClusterProfiler, ARecoveryKeepsTheCachedProfileUnlessItsStepIsSlowerThanThatPredicts) {
  const Scratch folder;
  parallel::run_in_process(2, [&](parallel::Communicator& host) {
    config::Job job = awkward_job("gpt2");
    job.profile_cache = folder / "cache";
    const DeviceAssignment placement = place_ranks(config::DeviceChoice::cpu, host);
    const Resources resources = claim_resources(placement);
    const auto model = models::build_model(job.model, Precision::fp64);
    ClusterProfiler first(*model, autotune_config(job, *model), resources, *placement.world);
    const parallel::Plan plan = first.planner({.data = 2}).candidates(1).front().plan;
    EXPECT_FALSE(first.keep_if_it_predicts(plan, 1e-9));
    first.measure(plan, 0.1, {}, /*keeps_blocks=*/true);
    first.write_to_cache(planner::to_text({first.config().profile_subject, first.profile()}));

    for (const double slowdown : {1.0, 2.0}) {
      ClusterProfiler recovered(*model, autotune_config(job, *model, /*is_recovery=*/true), resources,
                                *placement.world);
      EXPECT_FALSE(recovered.profile().collectives.empty());
      EXPECT_EQ(recovered.keep_if_it_predicts(plan, slowdown * recovered.planner({}).price(plan).seconds()),
                slowdown == 1);
    }
  });
}

}  // namespace
}  // namespace braid::runtime
