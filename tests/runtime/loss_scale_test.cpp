#include "helpers.h"
#include "parallel/comm/agreement.h"
#include "ranks/ranks.h"
#include "runtime/trainer.h"

namespace braid::runtime {
namespace {

// Its scale starts three halvings above the largest at which the logits' gradient fits in fp16.
config::Job overflowing_job(const parallel::Plan& plan) {
  config::Job job = awkward_job("gpt2");
  job.train.precision = Precision::fp16;
  job.train.steps = 10;
  job.train.loss_scale = 1 << 25;
  job.train.loss_scale_window = 2;
  job.parallel = parallel::PlanConstraints::exactly(plan);
  return job;
}

bool same_values(const std::vector<parallel::Shards>& a, const std::vector<parallel::Shards>& b) {
  const auto same = [](const at::Tensor& x, const at::Tensor& y) { return !x.defined() || x.equal(y); };
  return std::ranges::equal(a, b, [&](const parallel::Shards& x, const parallel::Shards& y) {
    return std::ranges::equal(x, y, same);
  });
}

std::vector<parallel::Shards> copy_of(std::vector<parallel::Shards> fields) {
  for (parallel::Shards& field : fields) {
    for (at::Tensor& shard : field) {
      shard = shard.defined() ? shard.clone() : shard;
    }
  }
  return fields;
}

TEST(LossScale, AnOverflowSkipsTheSameStepOnEveryRank) {
  for (const parallel::Plan& plan :
       {parallel::Plan{2, 1, 1, 2, 3, 0, {7}}, parallel::Plan{1, 1, 2, 0, 4, 0, {3, 4}},
        parallel::Plan{2, 2, 2, 3, 2, 0, {4, 3}}}) {
    if (plan.ranks() > setting().most_ranks) {
      continue;
    }
    on_ranks(plan.ranks(), [&](parallel::Communicator& world) {
      Reporter silent;
      Trainer trainer(overflowing_job(plan), world, silent);
      parallel::LossScale expected{1 << 25};
      int64_t updates = 0;
      while (!trainer.finished()) {
        const std::vector<parallel::Shards> before = copy_of(trainer.engine().state().slots);
        const StepResult step = trainer.advance().step;
        const double skips = sum_of(world, {step.skipped ? 1.0 : 0.0})[0];
        EXPECT_EQ(skips, step.skipped ? world.size() : 0);
        EXPECT_EQ(same_values(before, trainer.engine().state().slots), step.skipped);
        EXPECT_TRUE(step.skipped || step.step > 3);
        EXPECT_EQ(step.loss_scale, expected.value);
        expected = next_loss_scale(expected, step.skipped, 2);
        updates += step.skipped ? 0 : 1;
      }
      EXPECT_GT(updates, 0);
      EXPECT_EQ(trainer.engine().state().progress, (parallel::Progress{10, updates, {110}, 7, expected}));
    });
  }
}

TEST(LossScale, AResumeOnOtherRanksKeepsTheScaleAndItsCount) {
  on_ranks(2, [](parallel::Communicator& world) {
    const Scratch scratch;
    config::Job job = overflowing_job({2, 1, 1, 1, 3, 0, {7}});
    job.train.loss_scale_window = 100;
    job.checkpoint = {.dir = gather_text(world, scratch / "checkpoints").front()};
    Reporter silent;
    parallel::Progress saved;
    {
      Trainer trainer(job, world, silent);
      while (!trainer.finished()) {
        trainer.advance();
      }
      saved = trainer.engine().state().progress;
    }
    const parallel::LossScale scale = saved.loss_scale.value_or(parallel::LossScale());
    EXPECT_LT(scale.value, job.train.loss_scale / 4);
    EXPECT_GT(scale.clean_steps, 0);

    job.parallel = {};
    job.train.steps = 11;
    job.train.precision.reset();
    on_first_ranks(world, 1, [&](parallel::Communicator& alone) {
      Trainer resumed(job, alone, silent);
      EXPECT_EQ(resumed.engine().state().progress, saved);
      EXPECT_EQ(resumed.advance().step.loss_scale, scale.value);
    });
  });
}

}  // namespace
}  // namespace braid::runtime
