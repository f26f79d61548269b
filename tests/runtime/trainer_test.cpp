#include "runtime/trainer.h"

#include "cli/verify/comparison.h"
#include "helpers.h"
#include "models/families.h"
#include "parallel/comm/in_process.h"

namespace braid::runtime {
namespace {

cli::Record alone(const config::Job& job) {
  return cli::run_on_one_rank(job, 3, *parallel::single_rank_group());
}

TEST(Trainer, EpochsAreRoundedUpToWholeBatches) {
  config::Job job = awkward_job("gpt2");
  job.train.steps.reset();
  job.train.epochs = 2;
  Reporter silent;
  const auto world = parallel::single_rank_group();
  Trainer trainer(job, *world, silent);
  while (!trainer.finished()) {
    trainer.advance();
  }
  EXPECT_EQ(trainer.step(), 6) << "58 samples in batches of 11";
}

TEST(Trainer, DropoutChangesWithEachStepButIsOffInEvaluation) {
  config::Job job = awkward_job("gpt2");
  job.optimizer.lr = job.lr_schedule.min_lr = 0;
  job.data.sources[0].samples = job.train.batch;
  job.data.shuffle = false;
  const cli::Record with_dropout = alone(job);
  job.model.dropout = 0;
  const cli::Record without = alone(job);
  EXPECT_EQ(without.losses[0], without.losses[1]);
  EXPECT_NE(with_dropout.losses[0], with_dropout.losses[1]);
  EXPECT_EQ(with_dropout.validation_losses, without.validation_losses);
}

TEST(Trainer, RanksWithDifferentJobsRefuseToStart) {
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"rank 1", "another job"}, [] {
    parallel::run_in_process(2, [](parallel::Communicator& world) {
      config::Job job = awkward_job("gpt2");
      job.train.seed = world.rank();
      Reporter silent;
      const Trainer trainer(job, world, silent);
    });
  }));
}

// The controller is told what each step took, so no real step's time matters.
struct PlanControl : testing::Test {
  const config::Job job = awkward_job("gpt2");
  const std::unique_ptr<parallel::Communicator> host = parallel::single_rank_group();
  const DeviceAssignment placement = place_ranks(config::DeviceChoice::cpu, *host);
  const Resources resources = claim_resources(placement);
  const std::unique_ptr<Model> model = models::build_model(job.model, Precision::fp64);
  PlanController controller{*model, autotune_config(job, *model), resources, {0, 1000}, *placement.world};
  int64_t step = 0;
};

TEST_F(PlanControl, GoesBackFromAPlanThatProvesSlowerAndNeverReturnsToIt) {
  const auto next_decision = [&](const parallel::Plan& plan, double seconds) {
    do {
      controller.observe(seconds, 1, {});
      ++step;
    } while (!controller.has_decision_after(step) && step < 100);
    return controller.decide(step, plan);
  };
  const parallel::Plan wasteful{.recompute = 1, .stage_blocks = {7}};
  const parallel::Plan better = next_decision(wasteful, 1).choice.plan;
  EXPECT_EQ(better.recompute, 0);
  const planner::Decision back = next_decision(better, 2);
  EXPECT_EQ(step, 3 + 6);
  EXPECT_EQ(back.choice.plan, wasteful);
  EXPECT_EQ(back.cause, planner::DecisionCause::rolled_back);
  for (int steady = 0; steady < 20; ++steady) {
    controller.observe(1, 1, {});
  }
  EXPECT_NE(next_decision(wasteful, 2).choice.plan, better);
}

TEST_F(PlanControl, TakesNoRunOfLongBatchesForASlowdown) {
  const auto replans_within = [&](int steps, double seconds, double work) {
    for (int taken = 0; taken < steps && !controller.has_decision_after(step); ++taken, ++step) {
      controller.observe(seconds, work, {});
    }
    return controller.has_decision_after(step);
  };
  ASSERT_TRUE(replans_within(3, 1, 1));
  const double usual = controller.decide(step, controller.first_decision().choice.plan).choice.seconds();
  EXPECT_FALSE(replans_within(20, usual, 1));
  EXPECT_FALSE(replans_within(50, 2 * usual, 2));
  EXPECT_TRUE(replans_within(50, 2 * usual, 1));
}

TEST(ClusterProfiler, ARecoveryMeasuresAgainOnlyIfItsStepIsSlowerThanTheCachePredicts) {
  const Scratch folder;
  parallel::run_in_process(2, [&](parallel::Communicator& host) {
    config::Job job = awkward_job("gpt2");
    job.profile_cache = folder / "cache";
    const DeviceAssignment placement = place_ranks(config::DeviceChoice::cpu, host);
    const Resources resources = claim_resources(placement);
    const auto model = models::build_model(job.model, Precision::fp64);
    ClusterProfiler first(*model, autotune_config(job, *model), resources, *placement.world);
    const parallel::Plan plan = first.planner({.data = 2}).candidates(1).front().plan;
    first.measure(plan, 0.1, {});
    if (host.rank() == 0) {
      first.save(folder / "profile.json");
    }
    const auto latency = [](const ClusterProfiler& profiler) {
      const planner::Profile profile = profiler.planner({}).profile();
      return profile.collectives.empty() ? 0 : profile.collectives.begin()->second.latency;
    };
    EXPECT_GT(latency(first), 0);

    for (const double slowdown : {1.0, 2.0}) {
      ClusterProfiler recovered(*model, autotune_config(job, *model, /*is_recovery=*/true), resources,
                                *placement.world);
      recovered.measure(plan, slowdown * recovered.planner({}).price(plan).seconds(), {});
      EXPECT_EQ(latency(recovered) == latency(first), slowdown == 1);
    }
  });
}

TEST(LossScale, HalvesOnOverflowAndDoublesAfterACleanWindow) {
  EXPECT_EQ(next_loss_scale({1024, 7}, true, 9), (parallel::LossScale{512, 0}));
  EXPECT_EQ(next_loss_scale({1024, 0}, true, 0), (parallel::LossScale{1024, 0}));
  EXPECT_EQ(next_loss_scale({1024, 7}, false, 9), (parallel::LossScale{1024, 8}));
  EXPECT_EQ(next_loss_scale({1024, 8}, false, 9), (parallel::LossScale{2048, 0}));
  EXPECT_EQ(next_loss_scale({config::largest_loss_scale, 8}, false, 9).value, config::largest_loss_scale);
}

TEST(LossScale, IsDividedOutOfTheNormAndTheUpdate) {
  config::Job job = awkward_job("gpt2");
  job.optimizer = {.type = config::OptimizerType::sgd, .lr = 0.5};
  job.train.clip = 0;
  const cli::Record expected = alone(job);
  job.train.precision = Precision::fp16;
  job.train.loss_scale = 256;
  job.train.loss_scale_window = 1;
  const cli::Record actual = alone(job);
  for (int step = 0; step < 3; ++step) {
    EXPECT_NEAR(actual.grad_norms[step] / expected.grad_norms[step], 1, 1e-2);
    EXPECT_NEAR(actual.losses[step] / expected.losses[step], 1, 1e-3);
  }
}

TEST(Comparison, SeesOneWrongTensorOrNumber) {
  const config::Job job = awkward_job("gpt2");
  const auto model = models::build_model(job.model, Precision::fp64);
  const cli::Record expected = alone(job);
  cli::Record actual = alone(job);
  EXPECT_EQ(cli::compare(model->spec(), expected, actual).largest(), 0);
  actual.gradients[1][3].narrow(0, 0, 21).mul_(1 + 1e-6);
  actual.weights[2][0] = NAN;
  actual.validation_losses.pop_back();
  const cli::Differences differences = cli::compare(model->spec(), expected, actual);
  EXPECT_GT(differences.gradient, 1e-8);
  EXPECT_EQ(differences.weights, INFINITY);
  EXPECT_EQ(differences.validation_loss, INFINITY);
}

TEST(Resources, CoresAreDividedAmongTheRanksThatMayUseThem) {
  const std::vector<int> six{0, 1, 2, 3, 4, 5};
  EXPECT_EQ(fair_threads(six, {six}), 6);
  EXPECT_EQ(fair_threads(six, {six, six, six}), 2);
  EXPECT_EQ(fair_threads({0, 1}, {{0, 1}, {2, 3}}), 2);
  EXPECT_EQ(fair_threads({0}, {{0}, {0}, {0}}), 1);
}

}  // namespace
}  // namespace braid::runtime
