#include "config/job_file.h"
#include "config/toml/toml.h"
#include "helpers.h"
#include "runtime/optimizer/lr_schedule.h"

namespace braid::config::deepspeed {
namespace {

constexpr const char* model = "[model]\npreset = 'gpt2'\n[data]\nformat = 'synthetic'\n[train]\nsteps = 50\n";

JobSources sources(const std::string& config, const std::string& more = "batch = 6\n",
                   const std::vector<std::string>& assignments = {}) {
  return {"job.toml", model + more, "ds.json", config, assignments};
}

Job fitted(const JobSources& given, const StartupInfo& startup_info = {}) {
  return JobFile(given).resolve(startup_info).job;
}

testing::AssertionResult refuses(const std::string& config, std::initializer_list<std::string> words,
                                 int ranks = 1) {
  return fails_with(ExitStatus::bad_input, words, [&] { fitted(sources(config), {ranks, ranks}); });
}

int64_t mentions(const std::vector<std::string>& lines, const std::string& words) {
  return std::ranges::count_if(
      lines, [&](const std::string& line) { return line.find(words) != std::string::npos; });
}

TEST(DeepSpeedSyntax, HowAConfigIsWrittenChangesNothing) {
  const auto read = [](const std::string& config) {
    return toml_text(translate(sources(config), {}).settings);
  };
  const std::string plain = R"({"train_batch_size": 20, "fp16": {"enabled": true}})";
  EXPECT_NE(read(plain), read("{}"));
  for (const std::string& config : std::vector<std::string>{
           "{\n\"train_batch_size\": 2e1, // a\n# b\n/* c */ \"fp16\": {\"enabled\": "
           "true,},\n}\n",
           "train_batch_size: 20.0\nfp16: {\n  enabled: True,\n}",
           "{\u201Ctrain_batch_size\u201D:\u00A020\u00A0, 'fp\\u00316': {'enabled': \"true\"}}"}) {
    EXPECT_EQ(read(config), read(plain)) << config;
  }
}

TEST(DeepSpeedSyntax, AMistakeIsNamedWithItsLine) {
  EXPECT_TRUE(refuses("{\"fp16\": {\n\"enabled\": true,\n\"enabled\": true}}",
                      {"ds.json:3: duplicate key fp16.enabled", "ds.json:2"}));
  EXPECT_TRUE(
      refuses("{\n\"zero_optimization\": {\"stage\": ${stage},\n}}", {"ds.json:2:", "unfilled template"}));
  EXPECT_TRUE(refuses("{\n\"fp16\": {\"enabled\": true", {"ds.json:2:", "no }"}));
  EXPECT_TRUE(
      refuses("{\"dump_state\": yes, \"train_batch_size\": 4,\n}", {"ds.json:1:", "put text in quotes"}));
  EXPECT_TRUE(refuses("{\n\"train_batch_size\": 1_000,\n}", {"ds.json:2: train_batch_size", "whole number"}));
  EXPECT_TRUE(refuses("{\"fp16\": true}", {"a section"}));
  EXPECT_TRUE(refuses("{\"a\": " + std::string(1000, '['), {"nesting"}));
  EXPECT_TRUE(refuses("", {"empty"}));
}

TEST(DeepSpeedBatch, WithNoTotalItIsFixedByTheFirstStartAndThenByTheCheckpoint) {
  const JobSources given =
      sources(R"({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 2})");
  EXPECT_EQ(fitted(given, {4, 4}).train.batch, 24);
  EXPECT_EQ(fitted(given, {.ranks = 1, .first_ranks = 4}).train.batch, 24);
  EXPECT_EQ(fitted(given, {.ranks = 5, .first_ranks = 5, .saved_batch = 24}).train.batch, 24);
  EXPECT_EQ(fitted(given, {4, 4}).parallel.micro_batch, 3);
  EXPECT_EQ(fitted(sources(given.config_text, "[parallel]\ntensor = 2"), {4, 4}).train.batch, 12);
}

TEST(DeepSpeedBatch, SizesMustAgreeOnlyAtAFirstStartOnRanksThatDivideThem) {
  const std::string sizes = R"(, "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2})";
  EXPECT_TRUE(refuses("{\n\"train_batch_size\": 33" + sizes,
                      {"ds.json:2: train_batch_size is 33", "contradicts"}, 4));
  const std::string config = "{\"train_batch_size\": 32" + sizes;
  EXPECT_TRUE(refuses(config, {"contradicts", "start ranks for 4 replicas"}, 2));
  for (const StartupInfo& startup_info :
       {StartupInfo{4, 4}, StartupInfo{3, 3}, StartupInfo{2, 2, /*may_change=*/true}}) {
    EXPECT_EQ(fitted(sources(config), startup_info).train.batch, 32);
  }
}

TEST(DeepSpeedBatch, ElasticityGivesOneBatchOnAnyRanks) {
  const JobSources given = sources(
      R"({"elasticity": {"enabled": true, "micro_batch_sizes": [4, 8], "max_train_batch_size": 100}})");
  for (const auto& [ranks, micro] : {std::pair(2, 8), {8, 4}, {5, 0}}) {
    const Job job = fitted(given, {ranks, ranks});
    EXPECT_EQ(job.train.batch, 96);
    EXPECT_EQ(job.parallel.micro_batch.value_or(0), micro);
    EXPECT_EQ(job.checkpoint.value_or(checkpoints::CheckpointConfig()).dir, job.output_dir / "checkpoints");
  }
}

TEST(DeepSpeedPrecedence, IsSetThenTheConfigThenTheJobAndEachOverrideIsReported) {
  const auto [job, notes, warnings] =
      JobFile(
          sources(R"({"optimizer": {"type": "Adam", "params": {"lr": 0.2, "eps": 0.3, "betas": "auto"}}})",
                  "batch = 6\n[optimizer]\nlr = 0.1\neps = 0.1\nbetas = [0.1, 0.2]\n", {"optimizer.eps=0.4"}))
          .resolve({});
  EXPECT_EQ(job.optimizer.type, OptimizerType::adamw);
  EXPECT_EQ(job.optimizer.lr, 0.2);
  EXPECT_EQ(job.optimizer.eps, 0.4);
  EXPECT_EQ(job.optimizer.betas, (std::array{0.1, 0.2}));
  EXPECT_EQ(job.optimizer.weight_decay, 0);
  EXPECT_EQ(mentions(notes, "ds.json:1 overrides job.toml:9: optimizer.lr is 0.2, not 0.1"), 1);
  EXPECT_EQ(mentions(notes, "--set overrides ds.json:1: optimizer.eps is 0.4, not 0.3"), 1);
  EXPECT_FALSE(job.parallel.constrains());
}

TEST(DeepSpeedPrecedence, SetMayChangeTheOptimizerAndTheLength) {
  const Job job = fitted(sources(R"({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}})",
                                 "batch = 6\n", {"optimizer.type=adamw", "train.epochs=3"}));
  EXPECT_EQ(job.optimizer.type, OptimizerType::adamw);
  EXPECT_EQ(job.lr_schedule.decay_steps, std::nullopt);
}

TEST(DeepSpeedBatch, AMicroBatchThatFollowsFromTheRanksKeepsBatchNormsGroupsWhole) {
  const JobSources given =
      sources(R"({"train_batch_size": 256, "gradient_accumulation_steps": 1})", "",
              {"model={family='wideresnet', depth=10, width=1, classes=10, norm_group=64}"});
  EXPECT_EQ(fitted(given, {2, 2}).parallel.micro_batch, 128);
  EXPECT_EQ(fitted(given, {8, 2}).parallel.micro_batch, 64);
}

TEST(DeepSpeedPrecedence, AutoTakesTheScheduleFromTheJob) {
  const std::string config = R"({"scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto",
    "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}}})";
  const auto rate = [&](const std::string& more, int64_t updates) {
    const Job job = fitted(sources(config, "batch = 6\n[optimizer]\nlr = 2\n" + more));
    return runtime::next_hyperparameters(job.optimizer, job.lr_schedule, {.step = 40, .updates = updates}, 50)
        .lr;
  };
  EXPECT_DOUBLE_EQ(rate("[lr_schedule]\nwarmup_steps = 4", 2), 1);
  EXPECT_DOUBLE_EQ(rate("[lr_schedule]\nwarmup_steps = 4", 28), 1);
  EXPECT_DOUBLE_EQ(rate("", 0), 2 * 49 / 50.0);
}

TEST(DeepSpeedKeys, PrecisionIsTheConfigsIfItChoosesOne) {
  const auto precision = [](const std::string& config, const std::string& jobs) {
    return fitted(sources(config, "batch = 6\n" + jobs)).train.precision;
  };
  EXPECT_EQ(precision("{}", ""), Precision::fp32);
  EXPECT_EQ(precision(R"({"fp16": {"enabled": false}})", "precision = 'fp64'"), Precision::fp64);
  EXPECT_EQ(precision(R"({"bf16": {"enabled": false}})", "precision = 'bf16'"), Precision::fp32);
  EXPECT_EQ(precision(R"({"bf16": {"enabled": "auto"}})", ""), std::nullopt);
  EXPECT_EQ(precision(R"({"bf16": {"enabled": true}})", "precision = 'fp64'"), Precision::bf16);
  const TrainConfig fixed = fitted(sources(R"({"fp16": {"enabled": true, "loss_scale": 128}})")).train;
  EXPECT_EQ(std::tuple(fixed.precision, fixed.loss_scale, fixed.loss_scale_window),
            std::tuple(Precision::fp16, 128, 0));
  EXPECT_TRUE(refuses(R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})", {"choose one"}));
}

TEST(DeepSpeedKeys, EachIsAppliedOrReportedOrRefused) {
  const auto [job, notes, warnings] = JobFile(sources(R"({
    "zero_optimization": {"stage": 3, "overlap_comm": true, "offload_optimizer": {"device": "cpu"},
                          "offload_param": {"device": "nvme"}, "stgae": 1},
    "tensor_parallel": {"autotp_size": 2}, "pipeline": {"stages": 3}, "aio": {"queue_depth": 4},
    "activation_checkpointing": {"partition_activations": true}, "wandb": {"enabled": true},
    "curriculum_learning": {"enabled": false}, "gradient_cliping": 1, "fp16.enabled": true})"))
                                          .resolve({});
  const parallel::PlanConstraints& constraints = job.parallel;
  EXPECT_EQ(std::tuple(constraints.zero, constraints.tensor, constraints.pipeline, constraints.recompute,
                       constraints.offload),
            std::tuple(3, 2, 3, 1, true));
  for (const char* words :
       {"overlap_comm", "aio", "offload_param.device is not applied", "wandb", "curriculum_learning"}) {
    EXPECT_EQ(mentions(notes, words), 1) << words;
  }
  EXPECT_EQ(warnings.size(), 3);
  EXPECT_EQ(
      mentions(
          warnings,
          "ds.json:3: unknown key zero_optimization.stgae is ignored; did you mean zero_optimization.stage?"),
      1);
  EXPECT_EQ(mentions(warnings, "did you mean gradient_clipping?"), 1);
  EXPECT_TRUE(refuses(R"({"optimizer": {"type": "OneBitAdam"}})", {"1-bit"}));
  EXPECT_TRUE(refuses(R"({"sparse_attention": {"mode": "fixed"}})", {"sparse attention"}));
  EXPECT_TRUE(refuses(R"({"compression_training": {"a": {"b": {"enabled": true}}}})", {"compression"}));
  EXPECT_TRUE(refuses(R"({"scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 9}}})",
                      {"does not take it"}));
}

TEST(DeepSpeedKeys, ThePrintedJobIsTheSameJob) {
  const JobSources given = sources(R"({"optimizer": {"type": "Lamb"}, "checkpoint": {},
    "scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 1e-7, "cycle_max_lr": 0.1}}})",
                                   "batch = 6\n[[data.mix]]\n[[data.mix]]\nweight = "
                                   "2\n[[switch]]\nafter_step = 2\n[output]\ndir = 'a\\\"é'\n");
  const Settings settings = translate(given, {}).settings;
  const Settings again = parse_toml(toml_text(settings), "printed.toml");
  ASSERT_EQ(again.size(), settings.size());
  for (const auto& [key, setting] : settings) {
    EXPECT_EQ(toml_text(again.at(key).value), toml_text(setting.value)) << key;
  }
  EXPECT_EQ(job_from(again, "printed.toml").output_dir, "a\\\"é");
}

}  // namespace
}  // namespace braid::config::deepspeed
