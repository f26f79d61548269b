// That the simulated GPU catches each kind of misuse, and how the NCCL transport fails.
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>

#include "helpers.h"
#include "parallel/comm/agreement.h"
#include "ranks/ranks.h"
#include "runtime/autotune/link_profiler.h"
#include "runtime/trainer.h"
#include "simulated_gpu/machine.h"

namespace braid {
namespace {

using at::Tensor;
using simulated::machine;

Tensor ones(int64_t count, at::ScalarType type = at::kFloat) {
  return at::ones({count}, at::device(at::kPrivateUse1).dtype(type));
}

// A first transfer waits for its peers, so each group has had one.
void on_two_gpus(const std::function<void(parallel::Communicator&)>& body) {
  on_ranks(2, [&](parallel::Communicator& host) {
    const runtime::DeviceAssignment placement = runtime::place_ranks(config::DeviceChoice::cuda, host);
    placement.world->all_reduce(ones(1)).wait();
    barrier(host);
    body(*placement.world);
    ones(1).item();
    barrier(*placement.world);
  });
}

void expect_fault(const std::string& words, const std::function<void()>& action) {
  EXPECT_ANY_THROW(action());
  EXPECT_NE(machine().fault.find(words), std::string::npos) << machine().fault;
  machine().reset();
}

void set_on_own_gpu(bool simulated::Gpu::* trouble) {
  const std::scoped_lock lock(machine().mutex);
  simulated::current_gpu().*trouble = true;
}

void train_two_steps(const parallel::Plan& plan) {
  on_ranks(plan.ranks(), [&](parallel::Communicator& world) {
    config::Job job = awkward_job("gpt2");
    job.parallel = parallel::PlanConstraints::exactly(plan);
    runtime::Reporter silent;
    runtime::Trainer trainer(job, world, silent);
    trainer.advance();
    trainer.advance();
  });
}

TEST(Nccl, NeitherStartingNorAwaitingATransferStopsTheHost) {
  on_two_gpus([](parallel::Communicator& group) {
    const Tensor data = ones(4);
    // Rank 1 starts its half only once rank 0 has come through both calls.
    if (group.rank() == 1) {
      barrier(group);
    }
    group.all_reduce(data).wait();
    if (group.rank() == 0) {
      barrier(group);
    }
    EXPECT_EQ(data.sum().item<float>(), 8);
  });
}

TEST(SimulatedNccl, FailsOnAMismatchedCountTypeOrCall) {
  expect_fault("mismatch", [] {
    on_two_gpus([](parallel::Communicator& group) { group.all_reduce(ones(4 + group.rank())).wait(); });
  });
  expect_fault("mismatch", [] {
    on_two_gpus([](parallel::Communicator& group) {
      group.all_reduce(ones(4, group.rank() == 0 ? at::kHalf : at::kBFloat16)).wait();
    });
  });
  expect_fault("mismatch", [] {
    on_two_gpus([](parallel::Communicator& group) {
      (group.rank() == 0 ? group.all_gather(ones(4)) : group.reduce_scatter(ones(4))).wait();
    });
  });
  expect_fault("mismatch", [] {
    on_two_gpus([](parallel::Communicator& group) {
      group.exchange({{1 - group.rank(), ones(4)}}, {{1 - group.rank(), ones(5)}}).wait();
    });
  });
}

TEST(SimulatedNccl, FailsOnAMismatchedOrder) {
  expect_fault("different orders", [] {
    on_two_gpus([](parallel::Communicator& group) {
      const auto other = group.subgroup({1, 0});
      const parallel::Work first = (group.rank() == 0 ? group : *other).all_reduce(ones(4));
      (group.rank() == 0 ? *other : group).all_reduce(ones(4)).wait();
    });
  });
  expect_fault("different orders", [] {
    on_two_gpus([](parallel::Communicator& group) {
      const parallel::Work sent = group.exchange({{1 - group.rank(), ones(4)}}, {});
      group.exchange({}, {{1 - group.rank(), ones(4)}}).wait();
    });
  });
}

TEST(SimulatedNccl, FailsOnABufferTouchedInFlight) {
  expect_fault("touched in flight", [] {
    on_two_gpus([](parallel::Communicator& group) {
      const Tensor data = ones(4);
      const parallel::Work sum = group.all_reduce(data);
      data.add_(1);
    });
  });
}

TEST(SimulatedNccl, FailsTrainingThatLacksEitherEventWait) {
  const parallel::Plan plan{2, 1, 1, 3, 3, 0, {7}};
  machine().transfers_ignore_events = true;
  expect_fault("before compute is done", [&] { train_two_steps(plan); });
  machine().compute_ignores_events = true;
  expect_fault("in flight", [&] { train_two_steps(plan); });
  train_two_steps(plan);
}

TEST(Nccl, ANetworkErrorAbortsEveryGroupAndSavesNothingMore) {
  const Scratch scratch;
  config::Job job = awkward_job("gpt2");
  job.parallel = parallel::PlanConstraints::exactly({2, 2, 1, 1, 3, 0, {7}});
  job.checkpoint = {.dir = scratch / "checkpoints", .every = 1};
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"NCCL could not finish a transfer", "NCCL_DEBUG"}, [&] {
    on_ranks(4, [&](parallel::Communicator& world) {
      runtime::Reporter silent;
      runtime::Trainer trainer(job, world, silent);
      trainer.advance();
      barrier(world);
      if (world.rank() == 2) {
        set_on_own_gpu(&simulated::Gpu::link_is_down);
      }
      trainer.advance();
    });
  }));
  EXPECT_TRUE(std::filesystem::exists(scratch / "checkpoints/step-00000001"));
  EXPECT_FALSE(std::filesystem::exists(scratch / "checkpoints/step-00000002"));
}

TEST(Nccl, WhatAnAbortedTransferLeftIsNeverAgreedOn) {
  EXPECT_ANY_THROW(on_two_gpus([](parallel::Communicator& group) {
    const Tensor data = ones(1);
    group.all_reduce(data).wait();
    barrier(group);
    set_on_own_gpu(&simulated::Gpu::link_is_down);
    const auto unsummed = data.item<double>();
    EXPECT_EQ(unsummed, 1);
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"NCCL could not"}, [&] { sum_of(group, {unsummed}); }));
  }));
}

struct Stepped {
  double grad_norm;
  parallel::Plan plan;
  int64_t nccl_bytes;
};

// Rank 0's steps. No step may make NCCL allocate, as it would do so at the peak of its memory.
std::vector<Stepped> train_without_new_connections(const config::Job& job, int ranks) {
  std::vector<Stepped> steps;
  on_ranks(ranks, [&](parallel::Communicator& world) {
    const simulated::Gpu& gpu = simulated::current_gpu();
    runtime::Reporter silent;
    runtime::Trainer trainer(job, world, silent);
    while (!trainer.finished()) {
      trainer.maybe_replan();
      const int64_t connections = gpu.connections_made;
      const double grad_norm = trainer.advance().step.grad_norm;
      EXPECT_EQ(gpu.connections_made, connections) << to_string(trainer.engine().layout().plan());
      if (world.rank() == 0) {
        steps.push_back({grad_norm, trainer.engine().layout().plan(), gpu.nccl_bytes});
      }
    }
  });
  return steps;
}

TEST(Nccl, EveryGroupIsConnectedBeforeAPlansFirstStep) {
  const parallel::Plan interleaved{.pipeline = 3,
                                   .micro_batch = 2,
                                   .stage_blocks = {2, 3, 2},
                                   .schedule = parallel::Schedule::interleaved,
                                   .virtual_stages = 2};
  const parallel::Plan grouped{.data = 4, .zero = 1, .micro_batch = 2, .stage_blocks = {7}, .zero_group = 2};
  const parallel::Plan divided{.data = 2,
                               .tensor = 2,
                               .pipeline = 2,
                               .micro_batch = 2,
                               .stage_blocks = {3, 4},
                               .sequence_parallel = true};
  parallel::Plan uneven{.zero = 1, .micro_batch = 6, .stage_blocks = {3, 4}};
  uneven.set_stage_tensor({2, 3});
  for (const parallel::Plan& plan : {interleaved, grouped, divided, uneven}) {
    config::Job job = awkward_job("gpt2");
    job.train.steps = 1;
    job.parallel = parallel::PlanConstraints::exactly(plan);
    EXPECT_EQ(train_without_new_connections(job, plan.ranks()).size(), 1);
  }
}

// The move takes 9 GiB for three peers, and the new plan as much for its groups. There is room for only one.
TEST(Nccl, ASwitchNearTheMemoryLimitSurvives) {
  config::Job job = awkward_job("gpt2");
  job.train.steps = 2;
  job.parallel = parallel::PlanConstraints::exactly({4, 1, 1, 3, 3, 0, {7}});
  const std::vector<Stepped> expected = train_without_new_connections(job, 4);

  machine().connection_bytes = 3 * gibibyte;
  for (simulated::Gpu& gpu : machine().gpus) {
    gpu.memory_bytes = 10 * gibibyte;
  }
  job.switches = {{1, parallel::PlanConstraints::exactly({2, 2, 1, 1, 3, 0, {7}})}};
  const std::vector<Stepped> steps = train_without_new_connections(job, 4);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].nccl_bytes, 3 * gibibyte);
  EXPECT_EQ(steps[1].nccl_bytes, 9 * gibibyte);
  EXPECT_EQ(steps[1].plan.tensor, 2);
  EXPECT_NEAR(steps[1].grad_norm / expected[1].grad_norm, 1, 1e-9);
}

TEST(Nccl, GroupsThatTakeMoreThanWasPlannedLeadToAPlanThatNeedsLess) {
  config::Job job = activation_heavy_job(2);
  job.parallel.zero = 0;
  job.parallel.micro_batch = 8;
  job.switches = {{1, {.micro_batch = 32}}};
  // All-reduce's two algorithms leave 26 MiB beyond the 640 that the planner sets aside for CUDA. Without
  // recompute, the second step's activations alone take 32.
  machine().connection_bytes = (machine().gpus[0].memory_bytes - (640 + 26) * mebibyte) / 2;
  const std::vector<Stepped> steps = train_without_new_connections(job, 2);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].plan.recompute, 0);
  EXPECT_EQ(steps[1].plan.micro_batch, 32);
  EXPECT_GT(steps[1].plan.recompute, 0);
}

// No group may be aborted on the way, as a rank's failure would do.
TEST(Nccl, ARefusedAllocationInAProfileOrASwitchLeavesItWorking) {
  config::Job job = awkward_job("gpt2");
  job.model.layers = 1;
  job.train.steps = 2;
  job.train.batch = 2;
  job.data.sources[0].validation_fraction = 0;
  job.parallel = parallel::PlanConstraints::exactly({2, 1, 1, 0, 1, 0, {3}});
  job.switches = {{1, parallel::PlanConstraints::exactly({1, 2, 1, 0, 2, 0, {3}})}};
  const double expected = train_without_new_connections(job, 2).back().grad_norm;
  for (const int64_t allocation : {5, 30, 80}) {
    on_ranks(2, [&](parallel::Communicator& world) {
      const auto refuse = [&](int64_t count) {
        const std::scoped_lock lock(machine().mutex);
        simulated::current_gpu().allocations_until_refusal = world.rank() == 1 ? count : -1;
      };
      runtime::Reporter silent;
      runtime::Trainer trainer(job, world, silent);
      trainer.advance();
      refuse(allocation);
      trainer.maybe_replan();
      EXPECT_NEAR(trainer.advance().step.grad_norm / expected, 1, 1e-9);
      EXPECT_EQ(trainer.engine().layout().plan().data, 2);

      const runtime::DeviceAssignment placement = runtime::place_ranks(config::DeviceChoice::cuda, world);
      planner::Profile profile{.devices = {{}}, .nodes = {{}}, .ranks = {{}, {}}};
      refuse(0);
      EXPECT_THROW(runtime::measure_links(profile, *placement.device, 0, *placement.world),
                   parallel::RankOutOfMemory);
      barrier(*placement.world);
    });
  }
}

TEST(Nccl, AWrongSumAtTheStartStopsEveryRank) {
  machine().corrupts_sums = true;
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"wrong sum", "NCCL_P2P_DISABLE=1"},
                         [] { train_two_steps({2, 1, 1, 0, 3, 0, {7}}); }));
}

TEST(Nccl, AStalledTransferEndsAndNamesItsRanks) {
  ::setenv("BRAID_NCCL_TIMEOUT", "2s", 1);
  const auto restore = c10::make_scope_exit([] { ::unsetenv("BRAID_NCCL_TIMEOUT"); });
  std::array<std::string, 3> errors;
  on_ranks(3, [&](parallel::Communicator& host) {
    try {
      const runtime::DeviceAssignment placement = runtime::place_ranks(config::DeviceChoice::cuda, host);
      if (host.rank() == 1) {
        return;
      }
      const auto pair = placement.world->subgroup({2, 0});
      pair->all_reduce(ones(1)).wait();
      barrier(*pair);
      if (host.rank() == 2) {
        set_on_own_gpu(&simulated::Gpu::is_stalled);
      }
      barrier(*pair);
      pair->all_reduce(ones(1)).wait();
      ones(1).item();
      barrier(*pair);
    } catch (const Error& error) {
      errors.at(host.rank()) = error.what();
    }
  });
  EXPECT_TRUE(!errors[0].empty() && !errors[2].empty());
  EXPECT_NE((errors[0] + errors[2]).find("could not finish an all-reduce among ranks 0, 2 within 2s"),
            std::string::npos)
      << errors[0] << errors[2];
}

TEST(Nccl, ARankThatFailsAloneLeavesWithoutItsPeer) {
  EXPECT_ANY_THROW(on_two_gpus([](parallel::Communicator& group) {
    const auto other = group.subgroup({1, 0});
    other->all_reduce(ones(1)).wait();
    const parallel::Work never_met =
        (group.rank() == 0 ? *other : group).all_reduce(ones(group.rank() == 0 ? 4 : 0));
    if (group.rank() == 0) {
      throw failure("on one rank");
    }
    barrier(group);
  }));
}

}  // namespace
}  // namespace braid
