// What training does only on GPUs.
#include "helpers.h"
#include "planner/cost/cluster.h"
#include "ranks/ranks.h"
#include "runtime/autotune/estimate_profile.h"
#include "runtime/trainer.h"
#include "simulated_gpu/machine.h"
#include "support/text.h"

namespace braid {
namespace {

using simulated::machine;

Precision train_to_the_end(const config::Job& job, int ranks) {
  Precision precision{};
  on_ranks(ranks, [&](parallel::Communicator& world) {
    runtime::Reporter silent;
    runtime::Trainer trainer(job, world, silent);
    while (!trainer.finished()) {
      trainer.advance();
    }
    if (world.rank() == 0) {
      precision = trainer.engine().layout().spec().precision;
    }
  });
  return precision;
}

TEST(GpuTraining, WaitsForTheGpuOnceAStep) {
  for (const Precision precision : {Precision::fp32, Precision::bf16, Precision::fp16}) {
    for (const parallel::Plan& plan :
         {parallel::Plan{1, 1, 1, 0, 4, 0, {4}}, parallel::Plan{2, 2, 2, 3, 2, 0.5, {2, 2}}}) {
      config::Job job = aligned_job(precision == Precision::bf16 ? "llama" : "gpt2", precision);
      job.model.dropout = 0.1;
      job.data.sources[0].validation_fraction = 0;
      job.parallel = parallel::PlanConstraints::exactly(plan);
      on_ranks(plan.ranks(), [&](parallel::Communicator& world) {
        runtime::Reporter silent;
        runtime::Trainer trainer(job, world, silent);
        const int64_t before = simulated::current_gpu().host_waits;
        for (int step = 0; step < 3; ++step) {
          trainer.advance();
        }
        EXPECT_EQ(simulated::current_gpu().host_waits - before, 3);
      });
    }
  }
}

TEST(GpuTraining, ProfilesWithEventsAndReportsTheAllocatorsPeak) {
  on_ranks(2, [](parallel::Communicator& world) {
    runtime::Reporter silent;
    runtime::Trainer trainer(aligned_job("gpt2", Precision::bf16), world, silent);
    runtime::StepResult last;
    while (!trainer.finished()) {
      trainer.maybe_replan();
      last = trainer.advance().step;
    }
    EXPECT_GE(last.peak_bytes, simulated::current_gpu().peak_bytes);
    EXPECT_LT(last.peak_bytes, 100 * mebibyte) << "the host's resident set is larger than this";
  });
}

// What the plan predicts beyond the peak of one step, and that peak.
std::pair<int64_t, int64_t> excess_and_peak(const models::ModelConfig& model, int64_t batch) {
  std::pair<int64_t, int64_t> found;
  on_ranks(1, [&](parallel::Communicator& world) {
    config::Job job = aligned_job("gpt2", Precision::bf16);
    job.model = model;
    job.train.batch = batch;
    job.parallel.micro_batch = batch;
    runtime::Reporter silent;
    runtime::Trainer trainer(job, world, silent);
    trainer.advance();
    const parallel::Layout& layout = trainer.engine().layout();
    const int64_t predicted =
        planner::price(planner::Workload(layout.spec(), job.train.batch, 2),
                       {.devices = {{.memory_bytes = gibibyte}}, .nodes = {{}}, .ranks = {{}}}, layout.plan())
            .memory.tensors();
    const int64_t peak = simulated::current_gpu().peak_bytes;
    found = {predicted - (peak + planner::allocator_slack(peak)), peak};
  });
  return found;
}

TEST(GpuTraining, PredictsThePeakWithAnOddVocabulary) {
  const auto [excess, peak] = excess_and_peak({.family = "gpt2",
                                               .layers = 1,
                                               .hidden = 256,
                                               .heads = 4,
                                               .kv_heads = 4,
                                               .vocab = 4001,
                                               .sequence = 32,
                                               .mlp = 64},
                                              16);
  EXPECT_GE(excess, 0);
  EXPECT_LE(excess, (peak + 16 * mebibyte) / 20);
}

// No fused kernel has a soft cap, so the scores are most of this peak.
TEST(GpuTraining, PredictsThePeakOfCappedAttention) {
  const auto [excess, peak] = excess_and_peak({.family = "gemma2",
                                               .layers = 2,
                                               .hidden = 32,
                                               .heads = 4,
                                               .vocab = 64,
                                               .sequence = 256,
                                               .window = 100},
                                              2);
  EXPECT_GT(peak, 4 * (2 * 4 * 256 * 256) * 4);
  EXPECT_GE(excess, 0);
  EXPECT_LE(excess, peak / 2);
}

TEST(GpuTraining, OffloadingTakesTheMomentsOffTheGpuAndChangesNoBit) {
  const Scratch scratch;
  std::map<bool, std::pair<double, int64_t>> outcomes;
  for (const bool offloads : {false, true}) {
    config::Job job = aligned_job("gpt2", Precision::bf16);
    job.parallel =
        parallel::PlanConstraints::exactly({.micro_batch = 4, .stage_blocks = {4}, .offload = offloads});
    job.checkpoint = {.dir = scratch / fmt::to_string(offloads), .every = 1};
    job.train.steps = 2;
    job.lr_schedule.decay_steps = 5;
    train_to_the_end(job, 1);
    job.train.steps = 4;
    on_ranks(1, [&](parallel::Communicator& world) {
      runtime::Reporter silent;
      runtime::Trainer trainer(job, world, silent);
      while (!trainer.finished()) {
        outcomes[offloads].first = trainer.advance().step.loss;
      }
      outcomes[offloads].second = simulated::current_gpu().used_bytes;
      EXPECT_EQ(simulated::current_gpu().uploads_beside_downloads > 0, offloads);
      if (!offloads) {
        outcomes[offloads].second -= 2 * trainer.engine().layout().held_elements(0) * 4;
      }
    });
  }
  EXPECT_EQ(outcomes[true], outcomes[false]);
}

TEST(GpuTraining, AttentionTakesTheFastestBackEndThatIsSafeForEachCall) {
  const auto back_ends_of = [](const models::ModelConfig& model) {
    std::vector<std::string> names;
    on_ranks(1, [&](parallel::Communicator& world) {
      config::Job job = aligned_job("gpt2", Precision::fp16);
      job.model = model;
      const Scratch scratch;
      runtime::Reporter reporter(job.output_dir = scratch / "out");
      testing::internal::CaptureStdout();
      runtime::Trainer(job, world, reporter).advance();
      names = split_at(testing::internal::GetCapturedStdout(), "\n");
    });
    std::erase_if(names, [](const std::string& line) { return !line.starts_with("Attention runs on "); });
    return names.size() == 1 ? names.front().substr(std::strlen("Attention runs on ")) : "";
  };
  const models::ModelConfig plain = aligned_job("gpt2", Precision::fp16).model;
  models::ModelConfig dropping = plain;
  dropping.dropout = 0.1;
  models::ModelConfig alternating = aligned_job("gpt_neo", Precision::fp16).model;
  alternating.window = 4;
  EXPECT_EQ(back_ends_of(dropping), "flash attention");
  EXPECT_EQ(back_ends_of(plain), "cuDNN");
  EXPECT_EQ(back_ends_of(alternating), "cuDNN and flash attention");
  EXPECT_EQ(back_ends_of(aligned_job("qwen3", Precision::fp16).model), "cuDNN");
  EXPECT_EQ(back_ends_of(aligned_job("gemma2", Precision::fp16).model),
            "plain operations, which store every score");
  machine().gpus[0].has_new_cudnn = false;
  EXPECT_EQ(back_ends_of(plain), "flash attention");
  machine().gpus[0].capability = 75;
  EXPECT_EQ(back_ends_of(plain), "the memory-efficient kernel");
}

TEST(GpuTraining, WarnsOnceOfAnAllocatorThatKeepsRetrying) {
  const Scratch scratch;
  runtime::Reporter reporter(scratch / "out");
  testing::internal::CaptureStderr();
  on_ranks(1, [&](parallel::Communicator& world) {
    config::Job job = aligned_job("gpt2", Precision::bf16);
    job.train.steps = 7;
    job.output_dir = scratch / "out";
    runtime::Trainer trainer(job, world, reporter);
    simulated::current_gpu().retries_each_allocation = true;
    while (!trainer.finished()) {
      EXPECT_GT(trainer.advance().step.allocator_retries, 0);
    }
  });
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_NE(printed.find("empty its cache"), std::string::npos);
  EXPECT_EQ(printed.find("empty its cache"), printed.rfind("empty its cache"));
}

TEST(GpuTraining, PricesAnUnknownCardByItsProperties) {
  machine().gpus[0].capability = 86;
  on_ranks(1, [](parallel::Communicator& host) {
    const planner::Profile profile =
        runtime::survey(runtime::claim_resources(runtime::place_ranks(config::DeviceChoice::cuda, host)),
                        true, Precision::bf16);
    const planner::Rates& rates = profile.devices.front().rates;
    EXPECT_NEAR(rates.flops / planner::CostConstants().matmul_efficiency, 125e12, 1e12);
    EXPECT_NEAR(rates.memory_bytes / planner::CostConstants().memory_efficiency, 600e9, 1e9);
    machine().gpus[0].capability = 90;
    const planner::Profile hopper =
        runtime::survey(runtime::claim_resources(runtime::place_ranks(config::DeviceChoice::cuda, host)),
                        true, Precision::bf16);
    EXPECT_EQ(hopper.devices.front().rates.flops, 4 * rates.flops);
  });
}

TEST(GpuTraining, AutoIsWhatEveryGpuIsFastInAndIsKeptOnResume) {
  const Scratch scratch;
  config::Job job = aligned_job("gpt2", Precision::fp32);
  job.train.precision.reset();
  job.train.steps = 1;
  EXPECT_EQ(train_to_the_end(job, 2), Precision::bf16);

  machine().gpus[1].capability = 70;
  job.checkpoint = {.dir = scratch / "checkpoints"};
  EXPECT_EQ(train_to_the_end(job, 2), Precision::fp16);
  job.train.steps = 2;
  EXPECT_EQ(train_to_the_end(job, 1), Precision::fp16);
}

TEST(GpuTraining, RefusesWhatAGpuCannotDo) {
  const Scratch scratch;
  config::Job job = aligned_job("gpt2", Precision::bf16);
  job.train.steps = 1;
  job.checkpoint = {.dir = scratch / "checkpoints"};
  train_to_the_end(job, 1);

  machine().gpus[1].capability = 70;
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"rank 1", "train.precision is bf16", R"("fp16")"},
                         [&] { train_to_the_end(job, 2); }));
  job.train.precision.reset();
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"checkpoint was trained in bf16"},
                         [&] { train_to_the_end(job, 2); }));
  machine().gpus[1].capability = 61;
  EXPECT_TRUE(
      fails_with(ExitStatus::bad_input, {"rank 1", "6.1", "7.0 or more"}, [&] { train_to_the_end(job, 2); }));
}

}  // namespace
}  // namespace braid
