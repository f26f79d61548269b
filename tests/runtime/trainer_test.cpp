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
