// That the simulated GPU catches each kind of misuse, and how the NCCL transport fails.
#include <ATen/ops/ones.h>

#include "helpers.h"
#include "parallel/comm/agreement.h"
#include "ranks/ranks.h"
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
void on_two_gpus(const std::function<void(Communicator&)>& body) {
  on_ranks(2, [&](Communicator& host) {
    const Placement placement = place_ranks(DeviceChoice::cuda, host);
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

void take_link_down() {
  const std::scoped_lock lock(machine().mutex);
  simulated::current_gpu().link_is_down = true;
}

void train_two_steps(const Plan& plan) {
  on_ranks(plan.ranks(), [&](Communicator& world) {
    Job job = awkward_job("gpt2");
    job.parallel = Pins::exactly(plan);
    Reporter silent;
    Trainer trainer(job, world, silent);
    trainer.advance();
    trainer.advance();
  });
}

TEST(Nccl, NeitherStartingNorAwaitingATransferStopsTheHost) {
  on_two_gpus([](Communicator& group) {
    const Tensor data = ones(4);
    // Rank 1 starts its half only once rank 0 has come through both calls.
    if (group.rank() == 1) barrier(group);
    group.all_reduce(data).wait();
    if (group.rank() == 0) barrier(group);
    EXPECT_EQ(data.sum().item<float>(), 8);
  });
}

TEST(SimulatedNccl, FailsOnAMismatchedCountTypeOrCall) {
  expect_fault("mismatch", [] {
    on_two_gpus([](Communicator& group) { group.all_reduce(ones(4 + group.rank())).wait(); });
  });
  expect_fault("mismatch", [] {
    on_two_gpus([](Communicator& group) {
      group.all_reduce(ones(4, group.rank() == 0 ? at::kHalf : at::kBFloat16)).wait();
    });
  });
  expect_fault("mismatch", [] {
    on_two_gpus([](Communicator& group) {
      (group.rank() == 0 ? group.all_gather(ones(4)) : group.reduce_scatter(ones(4))).wait();
    });
  });
  expect_fault("mismatch", [] {
    on_two_gpus([](Communicator& group) {
      group.exchange({{1 - group.rank(), ones(4)}}, {{1 - group.rank(), ones(5)}}).wait();
    });
  });
}

TEST(SimulatedNccl, FailsOnAMismatchedOrder) {
  expect_fault("different orders", [] {
    on_two_gpus([](Communicator& group) {
      const auto other = group.subgroup({1, 0});
      const Pending first = (group.rank() == 0 ? group : *other).all_reduce(ones(4));
      (group.rank() == 0 ? *other : group).all_reduce(ones(4)).wait();
    });
  });
  expect_fault("different orders", [] {
    on_two_gpus([](Communicator& group) {
      const Pending sent = group.exchange({{1 - group.rank(), ones(4)}}, {});
      group.exchange({}, {{1 - group.rank(), ones(4)}}).wait();
    });
  });
}

TEST(SimulatedNccl, FailsOnABufferTouchedInFlight) {
  expect_fault("touched in flight", [] {
    on_two_gpus([](Communicator& group) {
      const Tensor data = ones(4);
      const Pending sum = group.all_reduce(data);
      data.add_(1);
    });
  });
}

TEST(SimulatedNccl, FailsTrainingThatLacksEitherEventWait) {
  const Plan plan{2, 1, 1, 3, 3, 0, {7}};
  machine().transfers_ignore_events = true;
  expect_fault("before compute is done", [&] { train_two_steps(plan); });
  machine().compute_ignores_events = true;
  expect_fault("in flight", [&] { train_two_steps(plan); });
  train_two_steps(plan);
}

TEST(Nccl, ANetworkErrorAbortsEveryGroupAndSavesNothingMore) {
  const Scratch scratch;
  Job job = awkward_job("gpt2");
  job.parallel = Pins::exactly({2, 2, 1, 1, 3, 0, {7}});
  job.checkpoint = {.dir = scratch / "checkpoints", .every = 1};
  EXPECT_TRUE(fails_with(ExitStatus::failed, {"NCCL could not finish a transfer", "NCCL_DEBUG"}, [&] {
    on_ranks(4, [&](Communicator& world) {
      Reporter silent;
      Trainer trainer(job, world, silent);
      trainer.advance();
      barrier(world);
      if (world.rank() == 2) take_link_down();
      trainer.advance();
    });
  }));
  EXPECT_TRUE(std::filesystem::exists(scratch / "checkpoints/step-00000001"));
  EXPECT_FALSE(std::filesystem::exists(scratch / "checkpoints/step-00000002"));
}

TEST(Nccl, WhatAnAbortedTransferLeftIsNeverAgreedOn) {
  EXPECT_ANY_THROW(on_two_gpus([](Communicator& group) {
    const Tensor data = ones(1);
    group.all_reduce(data).wait();
    barrier(group);
    take_link_down();
    const auto unsummed = data.item<double>();
    EXPECT_EQ(unsummed, 1);
    EXPECT_TRUE(fails_with(ExitStatus::failed, {"NCCL could not"}, [&] { sum_of(group, {unsummed}); }));
  }));
}

TEST(Nccl, ARankThatFailsAloneLeavesWithoutItsPeer) {
  EXPECT_ANY_THROW(on_two_gpus([](Communicator& group) {
    const auto other = group.subgroup({1, 0});
    other->all_reduce(ones(1)).wait();
    const Pending never_met =
        (group.rank() == 0 ? *other : group).all_reduce(ones(group.rank() == 0 ? 4 : 0));
    if (group.rank() == 0) throw failure("on one rank");
    barrier(group);
  }));
}

}  // namespace
}  // namespace braid
