// The law: the result does not depend on the plan.
#include <ranges>

#include "cli/verify/comparison.h"
#include "models/families.h"
#include "parallel/comm/agreement.h"
#include "parallel/nn/model.h"
#include "ranks/ranks.h"
#include "runtime/equality_checks.h"
#include "runtime/equality_jobs.h"

namespace braid::runtime {
namespace {

void expect_resume_changes_no_bit(const config::Job& job, const parallel::Plan& plan) {
  on_ranks(plan.ranks(), [&](parallel::Communicator& world) {
    const Scratch scratch;
    const std::string shared_folder = gather_text(world, scratch / "checkpoints").front();
    const cli::Record unbroken = cli::run_trial(job, {{plan, 8}}, shared_folder, world);
    const cli::Record resumed = cli::run_trial(job, {{plan, 6}, {plan, 8, true}}, shared_folder, world);
    if (world.rank() == 0) {
      EXPECT_EQ(
          cli::compare(models::build_model(job.model, Precision::fp32)->spec(), unbroken, resumed).largest(),
          0);
    }
  });
}

// The parameters of whole buckets, but for those that are undefined.
std::map<std::string, at::Tensor> by_name(const ModelSpec& spec, const parallel::Shards& buckets) {
  std::map<std::string, at::Tensor> tensors;
  for (int bucket = 0; bucket < spec.bucket_count(); ++bucket) {
    for (const parallel::Piece& piece : parallel::bucket_pieces(spec, bucket, {})) {
      if (buckets.at(bucket).defined()) {
        tensors[spec.parameters[piece.parameter].name] =
            parallel::view_of(buckets[bucket], piece, piece.area);
      }
    }
  }
  return tensors;
}

class OnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(OneToEight, OnRanks, testing::Range(1, 9));

TEST_P(OnRanks, RandomPlansSwitchesAndResumesEqualOneRankInFp64) {
  const int on_many = is_long_run() ? 4 : 1;
  for (const int seed : seeds(GetParam() <= 6 ? static_cast<int>(varied_jobs().size()) : on_many)) {
    const config::Job job = varied_job(seed + 4 * GetParam());
    expect_equal(job, trial_for(job, GetParam(), seed));
  }
}

TEST_P(OnRanks, FrozenParametersAndLoraEqualOneRankInFp64) {
  const int usual = GetParam() <= 5 ? 1 : 0;
  for (const int seed : seeds(is_long_run() ? static_cast<int>(fine_tuning_jobs().size()) : usual)) {
    const config::Job job = fine_tuning_job(seed + 3 * GetParam());
    expect_equal(job, trial_for(job, GetParam(), 400 + seed));
  }
}

TEST_P(OnRanks, UnequalLengthsAndDpoEqualOneRankInFp64) {
  const auto count = static_cast<int>(packed_jobs().size());
  const int usual = GetParam() <= 5 ? 1 : 0;
  for (const int seed : seeds(is_long_run() ? count : usual)) {
    const config::Job& job = packed_jobs()[(seed + 3 * GetParam()) % count];
    expect_equal(job, trial_for(job, GetParam(), 500 + seed));
  }
}

TEST_P(OnRanks, FirstStepGradientsAgreeOnTheTunedPath) {
  for (const int seed : seeds(is_long_run() ? 4 : 2)) {
    config::Job job = varied_job(seed + 4 * GetParam() + 1);
    job.train.precision = Precision::fp32;
    compare_with_one_rank(job, {{trial_for(job, GetParam(), 100 + seed).front().plan, 1}},
                          [](const cli::Differences& found) {
                            EXPECT_LE(found.gradient, 1e-4);
                            EXPECT_LE(found.loss, 1e-6);
                          });
  }
}

// In fp16 on a GPU that lacks bf16.
Precision narrow(Precision wanted) { return setting().has_bf16 ? wanted : Precision::fp16; }

TEST_P(OnRanks, SwitchesAndResumesKeepEveryBitInNarrowTypes) {
  const int usual = GetParam() <= 6 ? 1 : 0;
  for (const int seed : seeds(is_long_run() ? 3 : usual)) {
    config::Job job = varied_job(seed + 3 * GetParam());
    job.train.precision = (seed + GetParam()) % 3 == 0 ? Precision::fp16 : narrow(Precision::bf16);
    job.train.loss_scale = 1024;
    job.train.loss_scale_window = 2;
    compare_with_one_rank(job, trial_for(job, GetParam(), 200 + seed),
                          [](const cli::Differences& found) { EXPECT_LE(found.loss, 1e-2); });
  }
}

TEST(Equality, FrozenWeightsKeepEveryBitInNarrowTypes) {
  for (const int index : {0, 1}) {
    config::Job job = fine_tuning_job(index);
    job.train.precision = index == 0 ? narrow(Precision::bf16) : Precision::fp16;
    job.train.loss_scale = 1024;
    compare_with_one_rank(
        job,
        {{{2, 2, 1, 3, 3, 0, {7}}, 1}, {{2, 1, 2, 1, 3, 1, {2, 5}}, 2}, {{3, 1, 1, 3, 2, 0, {7}}, 3, true}},
        [](const cli::Differences& found) { EXPECT_LE(found.loss, 1e-2); });
  }
}

// Only ZeRO-3 divides frozen weights, so these switches move them and nothing else.
TEST(Equality, FrozenStagesHoldUnderEachScheduleAndZeroStage) {
  for (const int index : {0, 7}) {
    config::Job job = fine_tuning_job(index);
    job.optimizer.type = index == 0 ? config::OptimizerType::lamb : job.optimizer.type;
    cli::Trial trial;
    for (const int zero : {1, 3, 2, 0}) {
      parallel::Plan plan{2, 1, 3, zero, 2, zero == 3 ? 1.0 : 0.0, {2, 3, 2}};
      plan.offload = zero == 2;
      plan.schedule = zero == 0   ? parallel::Schedule::interleaved
                      : zero == 1 ? parallel::Schedule::one_f_one_b
                                  : parallel::Schedule::zero_bubble;
      plan.virtual_stages = zero == 0 ? 2 : 1;
      trial.push_back({plan, std::ssize(trial) + 1});
    }
    expect_equal(job, trial);
  }
}

// Plans could all agree on a wrong gradient, or on changing what is frozen.
TEST(Equality, FreezingChangesNoOtherGradientAndFrozenWeightsStay) {
  on_ranks(1, [](parallel::Communicator& world) {
    for (const int index : {0, 2, 4, 8}) {
      const config::Job frozen = fine_tuning_job(index);
      const config::Job full = with_frozen(frozen, {});
      const auto frozen_model = models::build_model(frozen.model, Precision::fp64);
      const auto full_model = models::build_model(full.model, Precision::fp64);
      const cli::Record record = cli::run_on_one_rank(frozen, 2, world);
      const auto gradients = by_name(frozen_model->spec(), record.gradients.at(0));
      const auto weights = by_name(frozen_model->spec(), record.weights);
      const auto expected = by_name(full_model->spec(), cli::run_on_one_rank(full, 1, world).gradients.at(0));
      const parallel::Layout whole(full_model->spec(), {.stage_blocks = {full_model->spec().block_count()}});
      const auto initial =
          by_name(full_model->spec(), parallel::initial_state(whole, 0, 0, full.train.seed).weights());
      for (const ParameterSpec& parameter : frozen_model->spec().parameters) {
        const std::string& name = parameter.name;
        if (parameter.is_frozen) {
          EXPECT_TRUE(!gradients.contains(name) && weights.at(name).equal(initial.at(name))) << name;
        } else {
          EXPECT_TRUE(gradients.at(name).allclose(expected.at(name), 1e-9, 1e-12)) << name;
        }
      }
    }
  });
}

TEST(Equality, HoldsInSizesThatSuitAGpu) {
  for (const char* family : {"gpt2", "llama", "gemma3_text"}) {
    for (const auto& [precision, tolerance] :
         {std::pair(Precision::fp32, 1e-4), {Precision::fp16, 1e-2}, {narrow(Precision::bf16), 1e-1}}) {
      for (const parallel::Plan& plan :
           {parallel::Plan{1, 2, 1, 0, 4, 0.5, {4}}, parallel::Plan{2, 1, 1, 3, 3, 0, {4}}}) {
        compare_with_one_rank(
            aligned_job(family, precision), {{plan, 1}},
            [most = tolerance](const cli::Differences& found) { EXPECT_LE(found.gradient, most); });
      }
    }
  }
}

TEST(Equality, EveryZeroStageHoldsUnderAllThreeSplitsAtOnce) {
  for (const char* family : {"gpt2", "t5"}) {
    cli::Trial trial;
    for (int zero = 0; zero <= 3; ++zero) {
      trial.push_back({{2, 2, 2, zero, 2, 0.5, {zero + 2, 5 - zero}}, zero + 1});
    }
    expect_equal(awkward_job(family), trial);
  }
}

// GPT-2 ties a weight between two stages, and T5 between three.
TEST(Equality, StageDegreesHoldUnderEachScheduleAndZeroStage) {
  for (const char* family : {"gpt2", "t5"}) {
    const bool is_t5 = std::string(family) == "t5";
    cli::Trial trial;
    for (int zero = 0; zero <= 3; ++zero) {
      parallel::Plan plan{.data = 2,
                          .zero = zero,
                          .micro_batch = 2,
                          .stage_blocks = is_t5 ? std::vector{2, 3, 2} : std::vector{3, 4},
                          .schedule = static_cast<parallel::Schedule>((zero + (is_t5 ? 1 : 0)) % 3),
                          .sequence_parallel = zero % 2 == 1};
      std::vector<int> degrees = is_t5 ? std::vector{2, 1, 1} : std::vector{3, 1};
      std::ranges::rotate(degrees, degrees.begin() + zero / 2);
      plan.set_stage_tensor(degrees);
      plan.virtual_stages = plan.schedule == parallel::Schedule::interleaved ? 2 : 1;
      trial.push_back({plan, zero + 1, /*resumes=*/zero == 2});
    }
    expect_equal(awkward_job(family), trial);
  }
}

TEST(Equality, PositionsCrossBetweenDegreesThatDoNotDivideEachOther) {
  parallel::Plan plan{.micro_batch = 3, .stage_blocks = {2, 2, 3}, .sequence_parallel = true};
  plan.set_stage_tensor({3, 2, 3});
  expect_equal(awkward_job("llama"), {{plan, 2}});
  expect_equal(packed_jobs()[2], {{plan, 2}});
}

// Each stage updates its own copy, so any difference in their gradients' bits would grow.
TEST(Equality, AResumeKeepsEveryBitOfAWeightTiedAcrossUnequalStages) {
  if (!setting().repeats_every_bit) {
    GTEST_SKIP() << "two runs on this device differ by rounding";
  }
  config::Job job = awkward_job("t5");
  job.train.precision = Precision::fp32;
  parallel::Plan plan{.micro_batch = 4, .stage_blocks = {2, 3, 2}};
  plan.set_stage_tensor({1, 2, 1});
  expect_resume_changes_no_bit(job, plan);
}

TEST(Equality, HoldsWithIdleRanksThroughASwitchAndASave) {
  const parallel::Plan without_the_first{
      1, 2, 2, 0, 2, 0, {3, 4}, {}, {}, parallel::RankPlacement::data_first, {{3, 5}, {1, 3}}};
  const parallel::Plan on_two{
      2, 1, 1, 3, 4, 0, {7}, {}, {3, 8}, parallel::RankPlacement::data_first, {{4, 5}, {1, 2}}};
  expect_equal(awkward_job("gpt2"),
               {{without_the_first, 1}, {on_two, 3}, {{1, 1, 1, 0, 11, 0, {7}}, 4, true}});
}

TEST(Equality, ReplicasWithNoSamplesStillJoinEveryCollective) {
  config::Job job = awkward_job("gpt2");
  job.train.batch = 3;
  job.train.eval_samples = 2;
  expect_equal(job,
               {{{8, 1, 1, 3, 1, 0, {7}}, 1}, {{4, 1, 2, 2, 1, 1, {1, 6}}, 2}, {{4, 2, 1, 0, 1, 0, {7}}, 3}});
}

TEST(Equality, APipelineMayHaveFewerMicroBatchesThanStages) {
  expect_equal(awkward_job("llama"),
               {{{1, 1, 7, 0, 11, 0, std::vector(7, 1)}, 2}, {{1, 1, 7, 0, 4, 1, std::vector(7, 1)}, 4}});
}

TEST(Equality, AResumeAtOrAfterAnEpochsEndKeepsItsPlace) {
  config::Job job = awkward_job("gpt2");
  job.data.sources[0].samples = 22;
  expect_equal(job, {{{3, 1, 1, 1, 2, 0, {7}}, 2},
                     {{1, 2, 1, 0, 3, 0, {7}}, 3, true},
                     {{2, 1, 2, 3, 4, 0, {2, 5}}, 7, true}});
}

TEST(Equality, AResumeUnderTheSamePlanChangesNoBitOfTheResult) {
  if (!setting().repeats_every_bit) {
    GTEST_SKIP() << "two runs on this device differ by rounding";
  }
  config::Job job = awkward_job("gpt2");
  job.train.precision = Precision::fp32;
  // Attention is 40% of a layer on one tensor rank and 25% on the other. In their order of declaration, the
  // norm and the bias that follow it would lie in different replicas' thirds, and be summed differently.
  job.model.heads = job.model.kv_heads = 3;
  job.model.mlp = 4 * job.model.hidden;
  expect_resume_changes_no_bit(job, {3, 2, 1, 1, 2, 0, {7}});
}

TEST(Equality, HoldsAsTheOptimizerIsOffloadedAndBroughtBack) {
  config::Job job = awkward_job("gpt2");
  job.optimizer.type = config::OptimizerType::lamb;
  const parallel::Plan resident{2, 1, 1, 1, 3, 0, {7}};
  parallel::Plan offloaded = resident;
  parallel::Plan moved{1, 1, 2, 0, 3, 0, {3, 4}};
  offloaded.offload = moved.offload = true;
  expect_equal(job, {{resident, 1, false},
                     {offloaded, 2, false},
                     {moved, 3, false},
                     {offloaded, 4, true},
                     {resident, 5, false}});
}

TEST(Equality, HoldsUnderEachScheduleAndWayToSaveMemory) {
  for (const char* family : {"gpt2", "t5", "gemma3_text"}) {
    const config::Job job = awkward_job(family);
    const std::vector<int> cuts =
        parallel::even_stage_blocks(models::build_model(job.model, Precision::fp64)->spec(), 2);
    const std::vector<int> whole{cuts[0] + cuts[1]};
    const parallel::Plan divided{
        .tensor = 2, .pipeline = 2, .micro_batch = 2, .stage_blocks = cuts, .sequence_parallel = true};
    parallel::Plan interleaved = divided;
    interleaved.schedule = parallel::Schedule::interleaved;
    interleaved.virtual_stages = 3;
    interleaved.recompute = 0.5;
    parallel::Plan postponing = divided;
    postponing.schedule = parallel::Schedule::zero_bubble;
    postponing.selective_recompute = true;
    const parallel::Plan grouped{
        .data = 4, .zero = 1, .micro_batch = 2, .stage_blocks = whole, .zero_group = 2};
    parallel::Plan lean = grouped;
    lean.zero = 3;
    lean.selective_recompute = true;
    expect_equal(job, {{interleaved, 1}, {grouped, 2}, {postponing, 3, true}, {lean, 4}, {divided, 5}});
  }
}

TEST(Equality, HoldsWithTheHeadInParts) {
  config::Job job = awkward_job("gpt2");
  job.model.sequence = 131;
  const std::vector<int> cuts =
      parallel::even_stage_blocks(models::build_model(job.model, Precision::fp64)->spec(), 2);
  const parallel::Plan sharded{.data = 2,
                               .tensor = 2,
                               .zero = 3,
                               .micro_batch = 5,
                               .stage_blocks = {cuts[0] + cuts[1]},
                               .selective_recompute = true};
  const parallel::Plan postponing{.tensor = 2,
                                  .pipeline = 2,
                                  .micro_batch = 5,
                                  .stage_blocks = cuts,
                                  .schedule = parallel::Schedule::zero_bubble,
                                  .selective_recompute = true};
  expect_equal(job, {{sharded, 2}, {postponing, 4}});
}

TEST(Equality, HoldsWhereRanksTakeFeaturesInBlocksOfEight) {
  for (const char* family : {"gpt2", "bert"}) {
    config::Job job = awkward_job(family);
    job.model.layers = 1;
    job.model.vocab = 523;
    job.model.mlp = 517;
    expect_equal(job, {{{1, 3, 1, 0, 4, 0, {3}}, 1}, {{1, 2, 1, 0, 4, 0, {3}}, 2, true}});
  }
}

TEST(Equality, HoldsForEachOptimizer) {
  for (const config::OptimizerConfig& optimizer :
       {config::OptimizerConfig{.type = config::OptimizerType::adam, .lr = 1e-2, .weight_decay = 0.1},
        config::OptimizerConfig{.type = config::OptimizerType::sgd, .lr = 0.5},
        config::OptimizerConfig{
            .type = config::OptimizerType::sgd, .lr = 0.5, .momentum = 0.9, .nesterov = true},
        config::OptimizerConfig{
            .type = config::OptimizerType::lamb, .lr = 5e-2, .weight_decay = 0.1, .decays_all = true}}) {
    config::Job job = awkward_job("gpt2");
    job.optimizer = optimizer;
    expect_equal(job, trial_for(job, 4, 300));
  }
}

}  // namespace
}  // namespace braid::runtime
