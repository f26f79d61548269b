// One rank has less memory than the planner believes.
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "helpers.h"
#include "kernels/cpu/memory_pool.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "ranks/ranks.h"
#include "runtime/trainer.h"
#include "support/sanitizers.h"
#include "support/units.h"

namespace braid::runtime {
namespace {

// Sets a limit a little above what the job's plan is predicted to need, and returns the part of it left for
// tensors.
int64_t bring_near_limit(config::Job& job, parallel::Communicator& host) {
  const DeviceAssignment placement = place_ranks(job.train.device, host);
  const Resources resources = claim_resources(placement);
  const auto model = models::build_model(job.model, Precision::fp32);
  model->place_on(*placement.device);
  // What earlier tests have freed would count here, but not after a dry run has trimmed it. The plan would
  // then seem far from the limit.
  placement.device->trim_memory();
  const PlanController controller(*model, autotune_config(job, *model), resources, {0, 2}, *placement.world);
  const planner::MemoryUse predicted = controller.first_decision().choice.memory;
  // Under a sanitizer a process is not seen to grow, and so seems smaller than predicted once it has run.
  const int64_t limit = predicted.total() / 10 * (is_sanitized ? 11 : 13);
  job.parallel.memory_limit = limit + resources.memory_bytes.front() - predicted.limit;  // With the reserve.
  return limit - predicted.process;
}

struct Training {
  std::vector<double> grad_norms;
  std::vector<parallel::Plan> plans;
};

// Given the `room` that the limit leaves for tensors, the last rank gets too little of it. A CPU's allocator
// is capped, and on a GPU something else takes the rest.
Training run_with(const config::Job& job, std::optional<int64_t> room, parallel::Communicator& world) {
  const int64_t tight =
      26 * mebibyte * setting().memory_scale;  // Without recompute, activations alone take 32.
  const auto lift = c10::make_scope_exit([] { kernels::memory_pool::set_capacity(INT64_MAX); });
  const at::Device device = place_ranks(job.train.device, world).device->id();
  at::Tensor ballast;
  if (room && world.rank() == world.size() - 1) {
    if (testing_gpu()) {
      ballast = at::empty({*room - tight}, at::device(device).dtype(at::kByte));
    } else {
      kernels::memory_pool::set_capacity(kernels::memory_pool::usage().used_bytes + tight);
    }
  }
  Reporter silent;
  Trainer trainer(job, world, silent);
  Training run;
  while (!trainer.finished()) {
    trainer.maybe_replan();
    run.grad_norms.push_back(trainer.advance().step.grad_norm);
    run.plans.push_back(trainer.engine().layout().plan());
  }
  return run;
}

int ranks() { return setting().ranks_have_own_allocators ? 2 : 1; }

void expect_same_training(const Training& actual, const Training& expected) {
  for (int step = 0; step < 2; ++step) {
    EXPECT_NEAR(actual.grad_norms.at(step) / expected.grad_norms.at(step), 1, 1e-4);
  }
}

TEST(MemoryDryRun, IfOneRankRunsOutAllTakeAPlanWithLessMemory) {
  on_ranks(ranks(), [](parallel::Communicator& world) {
    config::Job job = activation_heavy_job(world.size(), setting().memory_scale);
    const int64_t room = bring_near_limit(job, world);
    const Training ample = run_with(job, {}, world);
    EXPECT_EQ(ample.plans.front().recompute, 0);
    const Training capped = run_with(job, room, world);
    EXPECT_GT(capped.plans.front().recompute, 0);
    EXPECT_EQ(gather_text(world, to_string(capped.plans.front())).front(), to_string(capped.plans.front()));
    expect_same_training(capped, ample);
  });
}

TEST(MemoryDryRun, LayersBeforeTheFirstTrainedOneNeedNoRoomForActivations) {
  on_ranks(ranks(), [](parallel::Communicator& world) {
    config::Job job = activation_heavy_job(world.size(), setting().memory_scale);
    const int64_t room = bring_near_limit(job, world);
    job.model.freeze = {"embedding.*", "layer.[0-5].*"};
    const Training capped = run_with(job, room, world);
    EXPECT_EQ(capped.plans.front().recompute, 0);
    expect_same_training(capped, run_with(job, {}, world));
  });
}

TEST(MemoryDryRun, ThatFailsCostsAPlanItsSnapshotFirst) {
  config::Job job = awkward_job("gpt2");
  job.train.device = config::DeviceChoice::cpu;
  job.checkpoint = {.every = 1};
  on_ranks(1, [&](parallel::Communicator& host) {
    const DeviceAssignment placement = place_ranks(config::DeviceChoice::cpu, host);
    const auto model = models::build_model(job.model, Precision::fp64);
    PlanController controller(*model, autotune_config(job, *model), claim_resources(placement), {0, 2},
                              *placement.world);
    const planner::Decision first = controller.first_decision();
    const planner::Decision second = controller.fall_back(first, 0, std::nullopt);
    EXPECT_TRUE(first.snapshot_fits && !second.snapshot_fits);
    EXPECT_EQ(second.choice.plan, first.choice.plan);
    EXPECT_EQ(second.choice.memory.total(), first.choice.memory.total() - first.snapshot_bytes);
  });
}

TEST(MemoryDryRun, BeforeASwitchLeavesTheStateIntact) {
  on_ranks(ranks(), [](parallel::Communicator& world) {
    config::Job job = activation_heavy_job(world.size(), setting().memory_scale);
    const int64_t room = bring_near_limit(job, world);
    const Training ample = run_with(job, {}, world);
    job.parallel.micro_batch = 8;
    job.parallel.zero = 3;
    job.switches = {{1, {.zero = 1, .micro_batch = 32}}};
    const Training capped = run_with(job, room, world);
    EXPECT_EQ(capped.plans.front().recompute, 0);
    EXPECT_EQ(capped.plans.back().micro_batch, 32);
    EXPECT_GT(capped.plans.back().recompute, 0);
    expect_same_training(capped, ample);
  });
}

TEST(MemoryDryRun, OfAPinnedPlanEndsEveryRankWithTheCause) {
  on_ranks(ranks(), [](parallel::Communicator& world) {
    config::Job job = activation_heavy_job(world.size(), setting().memory_scale);
    job.parallel.zero = 3;
    job.parallel.recompute = 0;
    const int64_t room = bring_near_limit(job, world);
    EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits,
                           {fmt::format("rank {} ran out", world.size() - 1), "[parallel]"},
                           [&] { run_with(job, room, world); }));
  });
}

}  // namespace
}  // namespace braid::runtime
