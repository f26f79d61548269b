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

  // Whether a decision has come within so many steps.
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

  // Plans of `micro_batch` take 1 s, and all others a tenth longer.
  void settle(int64_t micro_batch) {
    while (decides_within(10, decision.choice.plan.micro_batch == micro_batch ? 1 : 1.1) &&
           decision.cause != DecisionCause::fastest_in_trials) {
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
  run.settle(11);
  EXPECT_FALSE(run.decides_within(20, 1));
  EXPECT_FALSE(run.decides_within(50, 2, 2));
  EXPECT_TRUE(run.decides_within(50, 2));
  EXPECT_EQ(run.decision.cause, DecisionCause::nothing_changed);
}

TEST_F(PlanControl, ProfilesAgainOnceADisturbanceOfItsFirstStepsHasEnded) {
  ControlledRun run(job, *host, {0, 10'000});
  ASSERT_TRUE(run.decides_within(3, 2));
  for (int decisions = 0; decisions < 10 && !run.decision.reason.starts_with("profiled again"); ++decisions) {
    run.decides_within(20, run.decision.choice.seconds() / 2);
  }
  EXPECT_TRUE(run.decision.reason.starts_with("profiled again")) << run.decision.reason;
  EXPECT_LT(run.decision.choice.seconds(), 1.5);
}

TEST_F(PlanControl, AResumeStartsOnThePlanThatTrialsChose) {
  const Scratch folder;
  job.output_dir = folder / "";
  ControlledRun first(job, *host, {0, 10'000});
  // It is not the simulator's choice, which is the whole batch at once.
  first.settle(6);
  ASSERT_EQ(first.decision.choice.plan.micro_batch, 6);
  write_text(folder / profile_file, to_text(first.controller.stored_profile()));

  const ControlledRun resumed(job, *host, {500, 10'000});
  EXPECT_EQ(resumed.decision.cause, DecisionCause::fastest_as_learnt);
  EXPECT_EQ(resumed.decision.choice.plan, first.decision.choice.plan);
  EXPECT_NEAR(resumed.decision.predicted_seconds, 1, 0.02);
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
