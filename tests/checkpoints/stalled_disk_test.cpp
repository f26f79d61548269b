#include <latch>

#include "checkpoints/faulty_disk.h"
#include "helpers.h"
#include "parallel/comm/in_process.h"
#include "runtime/trainer.h"

namespace braid::checkpoints {
namespace {

TEST(StalledDisk, TrainingGoesOnBesideASaveWhichStillHoldsItsOwnStep) {
  const Scratch scratch;
  const auto world = parallel::single_rank_group();
  runtime::Reporter silent;
  config::Job job = awkward_job("gpt2");
  job.checkpoint = {.dir = scratch / "checkpoints", .every = 2};

  std::latch step_3_has_ended(1);
  faulty_disk::watch(scratch / "", [&](const std::string& operation) {
    if (operation.starts_with("create") && operation.ends_with(".safetensors")) {
      step_3_has_ended.wait();
    }
    return 0;
  });
  double unbroken = 0;
  {
    runtime::Trainer trainer(job, *world, silent);
    while (trainer.step() < 3) {
      unbroken = trainer.advance().step.loss;
    }
    step_3_has_ended.count_down();
  }
  faulty_disk::stop_watching();

  runtime::Trainer resumed(job, *world, silent);
  EXPECT_EQ(resumed.step(), 2);
  EXPECT_EQ(resumed.advance().step.loss, unbroken);
}

}  // namespace
}  // namespace braid::checkpoints
