// One rank is refused one allocation, in each phase of profiling and switching.
#include <c10/core/CPUAllocator.h>

#include "helpers.h"

#include "long_run.h"
#include "parallel/comm/agreement.h"
#include "parallel/comm/in_process.h"
#include "runtime/autotune/link_profiler.h"
#include "runtime/trainer.h"
#include "support/files.h"

namespace braid::runtime {
namespace {

// While one exists, it counts each thread's allocations, and refuses the one that the thread has chosen.
class RefusingAllocator final : public c10::Allocator {
 public:
  static inline thread_local int64_t count = 0;
  static inline thread_local int64_t refused = -1;
  static inline thread_local size_t refused_bytes = 0;  // All of this size are refused.

  RefusingAllocator() { c10::SetCPUAllocator(this, /*priority=*/1); }
  RefusingAllocator(const RefusingAllocator&) = delete;
  RefusingAllocator& operator=(const RefusingAllocator&) = delete;
  ~RefusingAllocator() override { c10::SetCPUAllocator(real_, /*priority=*/1); }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes > 0 && (count++ == refused || bytes == refused_bytes)) {
      throw OutOfMemory("out of memory, as the test has chosen");
    }
    return real_->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return real_->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  c10::Allocator* real_ = c10::GetCPUAllocator();
};

// Counted from the start of the planning that follows `after_step`.
struct Refusal {
  int64_t after_step = 0;
  int rank = 0;
  int64_t allocation = -1;
};

struct Outcome {
  std::vector<double> losses;
  std::vector<parallel::Plan> plans;
  int64_t planning_allocations = 0;  // These two are of the refusal's rank.
  int64_t step_allocations = 0;
  std::string metrics;
};

Outcome train_with(config::Job job, int ranks, Refusal refusal) {
  const Scratch scratch;
  job.output_dir = scratch / "out";
  job.train.device = config::DeviceChoice::cpu;
  job.data.sources[0].validation_fraction = 0;
  Outcome outcome;
  testing::internal::CaptureStdout();
  parallel::run_in_process(ranks, [&](parallel::Communicator& world) {
    Reporter reporter(job.output_dir, world.rank() == 0);
    Trainer trainer(job, world, reporter);
    while (!trainer.finished()) {
      const bool is_chosen = trainer.step() == refusal.after_step && world.rank() == refusal.rank;
      RefusingAllocator::count = 0;
      RefusingAllocator::refused = is_chosen ? refusal.allocation : -1;
      trainer.maybe_replan();
      const int64_t planning = RefusingAllocator::count;
      const double loss = trainer.advance().step.loss;
      if (is_chosen) {
        outcome.planning_allocations = planning;
        outcome.step_allocations = RefusingAllocator::count - planning;
      }
      if (world.rank() == 0) {
        outcome.losses.push_back(loss);
        outcome.plans.push_back(trainer.engine().layout().plan());
      }
    }
    reporter.finish(trainer.step());
  });
  testing::internal::GetCapturedStdout();
  outcome.metrics = read_bytes(job.output_dir / "metrics.jsonl");
  return outcome;
}

void expect_same_losses(const Outcome& actual, const Outcome& expected) {
  ASSERT_EQ(actual.losses.size(), expected.losses.size());
  for (size_t step = 0; step < expected.losses.size(); ++step) {
    EXPECT_NEAR(actual.losses[step] / expected.losses[step], 1, 1e-9) << "step " << step + 1;
  }
}

config::Job switching_job(const std::string& family, const parallel::Plan& from, const parallel::Plan& to) {
  config::Job job = awkward_job(family);
  job.model.layers = 2;
  job.train.steps = 3;
  job.train.batch = 4;
  job.parallel = parallel::PlanConstraints::exactly(from);
  job.switches = {{1, parallel::PlanConstraints::exactly(to)}};
  return job;
}

// The allocations of a switch are those of resharding and of the new engine.
TEST(AllocationFailure, InASwitchLeavesTheJobOnItsLastPlan) {
  const RefusingAllocator allocator;
  const parallel::Plan from{.data = 2, .zero = 1, .micro_batch = 2, .stage_blocks = {4}};
  const parallel::Plan to{.tensor = 2, .micro_batch = 2, .stage_blocks = {4}};
  const config::Job job = switching_job("gpt2", from, to);
  const Outcome expected = train_with(job, 2, {.after_step = 1});
  ASSERT_EQ(expected.plans.back(), to);
  int fallbacks = 0;
  int cases = 0;
  for (int64_t allocation = 0; allocation < expected.planning_allocations;
       allocation += is_long_run() ? 1 : 3) {
    SCOPED_TRACE(allocation);
    const Outcome actual =
        train_with(job, 2, {.after_step = 1, .rank = ++cases % 2, .allocation = allocation});
    expect_same_losses(actual, expected);
    fallbacks +=
        actual.plans.back() == from && actual.metrics.find("ran out of memory") != std::string::npos ? 1 : 0;
  }
  EXPECT_GT(fallbacks, cases * 2 / 3);
}

TEST(AllocationFailure, InAPlansFirstStepLeavesTheJobOnItsLastPlan) {
  const RefusingAllocator allocator;
  const parallel::Plan from{.data = 4, .micro_batch = 1, .stage_blocks = {4}};
  parallel::Plan uneven{.micro_batch = 2,
                        .stage_blocks = {2, 1, 1},
                        .schedule = parallel::Schedule::zero_bubble,
                        .sequence_parallel = true};
  uneven.set_stage_tensor({2, 1, 1});
  const std::vector<parallel::Plan> plans{
      uneven,
      {.data = 2, .tensor = 2, .zero = 3, .micro_batch = 1, .recompute = 1, .stage_blocks = {4}},
      {.data = 2,
       .pipeline = 2,
       .zero = 2,
       .micro_batch = 1,
       .stage_blocks = {2, 2},
       .schedule = parallel::Schedule::interleaved,
       .virtual_stages = 2},
      {.tensor = 2, .micro_batch = 2, .stage_blocks = {4}, .context = 2},
      {.data = 2, .zero = 2, .micro_batch = 1, .stage_blocks = {4}, .context = 2, .expert = 3}};
  for (const parallel::Plan& to : plans) {
    config::Job job = switching_job(to.context > 1 ? "mixtral" : "gpt2", from, to);
    // Its update allocates nothing, so every allocation of the step comes before it.
    job.optimizer = {.type = config::OptimizerType::sgd, .lr = 0.5};
    for (int rank = 0; rank < 4; rank += is_long_run() ? 1 : 3) {
      const Outcome expected = train_with(job, 4, {.after_step = 1, .rank = rank});
      const int64_t cases = is_long_run() ? 40 : 3;
      for (int64_t index = 0; index < cases; ++index) {
        const int64_t allocation = expected.planning_allocations +
                                   RandomKey(index).with(rank).below(expected.step_allocations * 3 / 4);
        SCOPED_TRACE(fmt::format("allocation {} of rank {} under {}", allocation, rank, to_string(to)));
        const Outcome actual = train_with(job, 4, {.after_step = 1, .rank = rank, .allocation = allocation});
        expect_same_losses(actual, expected);
        EXPECT_EQ(actual.plans.back(), from);
      }
    }
  }
}

// The second plan runs out in its step, and so does the first, after the state has moved back to it.
TEST(AllocationFailure, WithNothingToFallBackToSavesTheStateAsItLies) {
  const Scratch scratch;
  config::Job job = awkward_job("gpt2");
  job.train.device = config::DeviceChoice::cpu;
  job.data.sources[0].validation_fraction = 0;
  job.train.steps = 3;
  const parallel::Plan first{.data = 2, .micro_batch = 6, .stage_blocks = {7}};
  const parallel::Plan second{.tensor = 2, .micro_batch = 6, .stage_blocks = {7}};
  job.parallel = parallel::PlanConstraints::exactly(first);
  job.switches = {{1, parallel::PlanConstraints::exactly(second)}};
  const Outcome expected = train_with(job, 2, {});

  const RefusingAllocator allocator;
  job.output_dir = scratch / "out";
  job.checkpoint = {.dir = scratch / "checkpoints", .every = 0};
  parallel::run_in_process(2, [&](parallel::Communicator& world) {
    Reporter silent;
    {
      Trainer trainer(job, world, silent);
      trainer.advance();
      trainer.maybe_replan();
      // Only a step allocates its two totals, the loss and the norm.
      RefusingAllocator::refused_bytes = world.rank() == 1 ? 2 * sizeof(double) : 0;
      EXPECT_TRUE(fails_with(ExitStatus::no_plan_fits, {"rank 1 ran out"}, [&] { trainer.advance(); }));
      RefusingAllocator::refused_bytes = 0;
    }
    Trainer resumed(job, world, silent);
    ASSERT_EQ(resumed.step(), 1);
    EXPECT_NEAR(resumed.advance().step.loss / expected.losses[1], 1, 1e-9);
  });
}

TEST(AllocationFailure, InProfilingLeavesTheJobTraining) {
  const RefusingAllocator allocator;
  config::Job job = awkward_job("gpt2");
  job.model.layers = 1;
  job.train.batch = 4;
  const Outcome expected = train_with(job, 2, {.after_step = 3, .rank = 1});
  for (const int64_t allocation : {20, 400}) {
    const Outcome actual = train_with(job, 2, {.after_step = 3, .rank = 1, .allocation = allocation});
    expect_same_losses(actual, expected);
    EXPECT_NE(actual.metrics.find("rank 1 ran out of memory while profiling"), std::string::npos);
  }
}

// How many allocations a whole profile makes depends on the clock, so its later phases are also run alone.
TEST(AllocationFailure, InTimingRanksOrLinksIsAgreedOnAndChangesNothing) {
  const RefusingAllocator allocator;
  parallel::run_in_process(2, [&](parallel::Communicator& host) {
    const config::Job job = awkward_job("gpt2");
    const DeviceAssignment placement = place_ranks(config::DeviceChoice::cpu, host);
    const auto model = models::build_model(job.model, Precision::fp64);
    ClusterProfiler profiler(*model, autotune_config(job, *model), claim_resources(placement), host);
    const planner::Planner planner = profiler.planner({.data = 2});
    const parallel::Plan plan = planner.candidates(1).front().plan;
    const ProfilingBudget budget{.bytes = 1 << 24, .seconds = 1, .ranks = {0, 1}};
    planner::Profile profile = profiler.profile();
    const std::vector<std::function<void()>> phases{
        [&] { measure_slowdowns(profile, *model, planner, budget, host); },
        [&] { measure_links(profile, *placement.device, budget.bytes, host); },
        [&] { measure_collectives(profile, {plan}, *placement.device, budget, host); }};
    const auto refuse_soon = [&] {
      RefusingAllocator::refused = host.rank() == 1 ? RefusingAllocator::count + 1 : -1;
    };
    for (const auto& phase : phases) {
      refuse_soon();
      EXPECT_THROW(phase(), parallel::RankOutOfMemory);
    }
    refuse_soon();
    EXPECT_FALSE(profiler.check(plan, 0.1, /*are_steps_slower=*/true).any());
    EXPECT_EQ(profiler.planner({}).price(plan).seconds(), planner.price(plan).seconds());
  });
}

}  // namespace
}  // namespace braid::runtime
