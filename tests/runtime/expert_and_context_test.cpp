// The result does not depend on the expert degree or on the context degree.
#include "parallel/comm/in_process.h"
#include "runtime/equality_checks.h"
#include "runtime/equality_jobs.h"

namespace braid::runtime {
namespace {

const std::vector<config::Job>& expert_jobs() {
  const std::vector<std::string> pair{"prompt", "completion"};
  static const std::vector<config::Job> jobs{
      awkward_job("mixtral", /*tied=*/false),
      with_unequal_records(awkward_job("qwen3_moe"), pair),
      with_isolated_documents(awkward_job("granitemoe")),
      with_lora(with_records(awkward_job("mixtral"), "pairs", pair)),
      with_dpo(awkward_job("granitemoe", /*tied=*/false)),
      with_frozen(awkward_job("qwen3_moe"), {"*.gate_up.*", "layer.0.*.router.*"})};
  return jobs;
}

// The routing of one rank's first step: the load-balancing loss, and the highest and the lowest load.
std::vector<double> first_routing(config::Job job) {
  job.train.device = config::DeviceChoice::cpu;
  std::vector<double> routing;
  parallel::run_in_process(
      1, [&](parallel::Communicator& world) { routing = cli::run_on_one_rank(job, 1, world).routing; });
  return routing;
}

class ExpertsOnRanks : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(TwoToEight, ExpertsOnRanks, testing::Range(2, 9));

TEST_P(ExpertsOnRanks, RandomPlansSwitchesAndResumesEqualOneRankInFp64) {
  for (const int seed : seeds(is_long_run() ? 4 * static_cast<int>(expert_jobs().size()) : 1)) {
    const config::Job& job = expert_jobs()[(seed + GetParam()) % expert_jobs().size()];
    expect_equal(job, trial_for(job, GetParam(), 600 + seed));
  }
}

TEST(ExpertEquality, HoldsWithBothAxesAndEveryOther) {
  expect_equal(expert_jobs()[1],
               {{{.data = 2,
                  .tensor = 2,
                  .zero = 3,
                  .micro_batch = 2,
                  .recompute = 1,
                  .stage_blocks = {5},
                  .sequence_parallel = true,
                  .context = 2,
                  .expert = 4},
                 1},
                {{.data = 2,
                  .pipeline = 2,
                  .zero = 2,
                  .micro_batch = 2,
                  .stage_blocks = {2, 3},
                  .schedule = parallel::Schedule::zero_bubble,
                  .zero_group = 2,
                  .context = 2,
                  .expert = 2},
                 2},
                {{.data = 5, .zero = 1, .micro_batch = 3, .stage_blocks = {5}, .expert = 2}, 3, true}});
}

TEST(ExpertEquality, HoldsWithExpertsThatGetNoTokensAndRanksThatHaveNoExperts) {
  config::Job job = awkward_job("mixtral");
  job.model.sequence = 3;
  job.train.batch = 2;
  set_model_key(job.model, "active_experts", 1);
  ASSERT_EQ(first_routing(job).at(2), 0);
  // Most of these replicas have no samples either.
  expect_equal(job, {{{.data = 7, .zero = 2, .stage_blocks = {5}, .expert = 7}, 2},
                     {{.data = 3, .pipeline = 2, .stage_blocks = {2, 3}, .expert = 2}, 4, true}});
}

TEST(ExpertEquality, HoldsWithAReplicaThatHasNoSamples) {
  for (const int index : {0, 4}) {
    expect_equal(expert_jobs()[index], {{{.data = 2,
                                          .zero = 3,
                                          .micro_batch = 4,
                                          .stage_blocks = {5},
                                          .replica_batches = {0, 11},
                                          .context = 2,
                                          .expert = 4},
                                         2}});
  }
}

// Equal tokens have equal states at every position. Most of their activations are then beyond what the rank
// that gets them keeps, and are computed again.
TEST(ExpertEquality, HoldsWithAllTokensOnOneExpert) {
  static const Scratch scratch;
  config::Job job = awkward_job("qwen3_moe");
  job.model.vocab = 257;
  job.model.dropout = 0;
  set_model_key(job.model, "active_experts", 1);
  job.optimizer = {.type = config::OptimizerType::sgd, .lr = 0.01};
  job.data.cache = scratch / "cache";
  job.data.sources[0] = {.corpus = {.format = data::DataFormat::text},
                         .train = {scratch.write("same.txt", std::string(500, 'a'))},
                         .validation_fraction = 0.1};
  ASSERT_EQ(first_routing(job).at(1), 5);
  expect_equal(job, {{{.data = 4, .zero = 1, .micro_batch = 2, .stage_blocks = {5}, .expert = 4}, 2}});
}

// A micro-batch is one prompt and its answer, so the first context rank has only the prompt.
TEST(ContextEquality, HoldsWithARankThatHasNoTargets) {
  config::Job job = with_records(awkward_job("mixtral"), "long prompts", {"prompt", "completion"},
                                 [](RandomKey key) { return 4 + key.below(2); });
  job.train.batch = 3;
  expect_equal(job, {{{.micro_batch = 1, .stage_blocks = {5}, .context = 4, .expert = 3}, 2}});
}

TEST(ContextEquality, HoldsWithMoreRanksThanHeadsOrTokens) {
  config::Job job = with_unequal_records(awkward_job("gemma2"), {"text"});
  job.model.layers = 2;
  job.model.heads = 4;
  job.model.head_size = 4;
  job.model.kv_heads = 2;
  job.train.batch = 4;
  expect_equal(
      job, {{{.zero = 1, .micro_batch = 1, .stage_blocks = {4}, .context = 7}, 2},
            {{.tensor = 2, .micro_batch = 2, .stage_blocks = {4}, .sequence_parallel = true, .context = 3},
             3,
             true}});
}

TEST(ExpertEquality, FirstStepGradientsAgreeOnTheTunedPath) {
  config::Job job = expert_jobs()[0];
  job.train.precision = Precision::fp32;
  compare_with_one_rank(
      job, {{{.tensor = 2, .zero = 1, .micro_batch = 6, .stage_blocks = {5}, .context = 2, .expert = 2}, 1}},
      [](const cli::Differences& found) {
        EXPECT_LE(found.gradient, 1e-4);
        EXPECT_LE(found.loss, 1e-6);
      });
}

}  // namespace
}  // namespace braid::runtime
