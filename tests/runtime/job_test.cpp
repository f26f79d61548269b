#include "helpers.h"
#include "runtime/config/keys.h"
#include "runtime/config/resolved.h"
#include "runtime/offline/models.h"
#include "runtime/optimizer.h"
#include "support/files.h"

namespace braid {
namespace {

constexpr const char* least_job = R"([model]
family = "gpt2"
layers = 2
hidden = 8
heads = 2
vocab = 256
sequence = 4
[data]
format = "text"
train = "corpus.txt"
[train]
steps = 3
batch = 2
)";

class JobFile : public testing::Test {
 protected:
  Job read(const std::string& extra, const std::vector<std::string>& assignments = {}) const {
    return read_job(scratch_.write("job.toml", least_job + extra), assignments);
  }

  testing::AssertionResult refuses(const std::string& extra, std::initializer_list<std::string> words) const {
    return fails_with(ExitStatus::bad_input, words, [&] { read(extra); });
  }

  testing::AssertionResult refuses_set(const std::string& assignment,
                                       std::initializer_list<std::string> words) const {
    return fails_with(ExitStatus::bad_input, words, [&] { read("", {assignment}); });
  }

  Scratch scratch_;
};

TEST_F(JobFile, HasDefaultsAndPathsRelativeToItself) {
  const Job job = read("");
  EXPECT_EQ(job.data.train, scratch_ / "corpus.txt");
  EXPECT_EQ(job.output_dir, scratch_ / "runs/job");
  EXPECT_EQ(job.optimizer.type, OptimizerType::adamw);
  EXPECT_FALSE(job.checkpoint);
  EXPECT_TRUE(read("[checkpoint]\n").checkpoint);
}

TEST_F(JobFile, SetTakesTomlValuesAndBareWords) {
  const Job job = read("", {"train.precision=bf16", "optimizer.betas=[0.5, 0.6]", "train.epochs=1.5",
                            "parallel.memory_limit=2GiB", "output.dir=2026-01-02", "checkpoint.every=1e2",
                            "switch=[{after_step=2, zero=3}]"});
  EXPECT_EQ(job.train.precision, Precision::bf16);
  EXPECT_EQ(job.optimizer.betas[1], 0.6);
  EXPECT_FALSE(job.train.steps);
  EXPECT_EQ(job.parallel.memory_limit, int64_t{2} << 30);
  EXPECT_EQ(job.output_dir, scratch_ / "2026-01-02");
  EXPECT_EQ(job.checkpoint.value_or(CheckpointConfig()).every, 100);
  EXPECT_EQ(job.switches.at(0).pins.zero, 3);
}

TEST_F(JobFile, AnUnknownKeyNamesItsLineAndTheNearestKnownOne) {
  EXPECT_TRUE(refuses("sede = 1\n", {"job.toml:14", "train.sede", "did you mean train.seed?"}));
  EXPECT_TRUE(refuses("batch_size = 1\n", {"did you mean train.batch?"}));
  EXPECT_TRUE(refuses("lr = 1\n", {"did you mean optimizer.lr?"}));
  EXPECT_TRUE(refuses("[optimiser]\nlr = 1\n", {"unknown table optimiser", "did you mean optimizer?"}));
  EXPECT_TRUE(
      refuses("[[switch]]\nafter_step = 1\ntenser = 2\n", {"job.toml:16", "did you mean switch.tensor?"}));
  EXPECT_TRUE(refuses_set("model.layer=3", {"--set", "did you mean model.layers?"}));
  EXPECT_TRUE(refuses_set("steps=3", {"did you mean train.steps?"}));
}

TEST_F(JobFile, ABadValueNamesItselfAndTheRule) {
  EXPECT_TRUE(refuses("clip = \"1\"\n", {"job.toml:14", "train.clip is \"1\"", "without quotes"}));
  EXPECT_TRUE(refuses("epochs = 1\n", {"only one"}));
  EXPECT_TRUE(refuses("steps = 4\n", {"job.toml:14", "not valid TOML"}));
  EXPECT_TRUE(refuses("[switch]\nafter_step = 1\n", {"[[switch]]"}));
  EXPECT_TRUE(
      refuses("[[switch]]\nafter_step = 2\n[[switch]]\nafter_step = 2\n", {"job.toml:17", "come after"}));
  EXPECT_TRUE(refuses_set("model.heads=3", {"must divide model.hidden"}));
  EXPECT_TRUE(refuses_set("model.dropout=1", {"below 1"}));
  EXPECT_TRUE(refuses_set("optimizer.lr=nan", {"optimizer.lr"}));
  EXPECT_TRUE(refuses_set("train.batch=2.5", {"whole number"}));
  EXPECT_TRUE(refuses_set("parallel.zero=4", {"from 0 to 3"}));
  EXPECT_TRUE(refuses_set("parallel.memory_limit=8", {"unit"}));
  EXPECT_TRUE(refuses_set("train.precision=fp8", {"\"bf16\""}));
  EXPECT_TRUE(refuses_set("train.steps", {"no value"}));
  EXPECT_TRUE(refuses_set("train=3", {"must be a table"}));
}

TEST_F(JobFile, CheckpointsAreSpacedInStepsOrInTime) {
  const auto table = [&](const std::string& keys) {
    return read("[checkpoint]\n" + keys).checkpoint.value_or(CheckpointConfig());
  };
  EXPECT_EQ(table(R"(every = "10m")").every_seconds, 600);
  EXPECT_EQ(table("grace = 25").grace_seconds, 25);
  EXPECT_EQ(table(R"(grace = "2 min")").grace_seconds, 120);
  EXPECT_TRUE(refuses_set("checkpoint.every=often", {"checkpoint.every", "unit"}));
  EXPECT_TRUE(refuses_set("checkpoint.grace=-1", {"seconds"}));
  EXPECT_TRUE(refuses_set("checkpoint.replicas=0", {"checkpoint.replicas"}));
  EXPECT_TRUE(refuses_set("checkpoint.storage=local", {"node-local"}));
  EXPECT_TRUE(refuses_set("checkpoint.shared_every=2", {"checkpoint.shared_dir"}));
}

// Or a resume would not show that it has changed.
TEST_F(JobFile, EveryKeyIsAmongTheResolvedSettings) {
  const Job job =
      read("", {"model.mlp=8", "model.tie_embeddings=true", "model.weights=a", "data.format=tokens",
                "data.dtype=uint8", "data.samples=1", "train.eval_samples=1", "lr_schedule.decay_steps=9",
                "checkpoint.grace=1", "checkpoint.shared_dir=b", "output.trace_step=1", "parallel.zero=2",
                "switch=[{after_step=2}]"});
  const auto resolved = resolved_settings(job, Precision::bf16);
  for (const auto& [table, keys] : job_keys()) {
    for (const std::string& key : keys) {
      if (table == "parallel" || table == "switch" || key == "preset" || key == "epochs") continue;
      EXPECT_TRUE(resolved.contains(fmt::format("{}.{}", table, key))) << table << "." << key;
    }
  }
  EXPECT_EQ(
      resolved.at("parallel.zero") + resolved.at("switch.1.after_step") + resolved.at("train.precision"),
      "22bf16");
}

TEST(Presets, HaveThePublishedSizesAndYieldToOtherKeys) {
  const Scratch scratch;
  const auto file = scratch.write("job.toml", "[train]\nbatch = 1\n");
  const auto parameters = [&](const std::vector<std::string>& assignments) {
    return spec_for(read_job(file, assignments, JobUse::plan).model, Precision::bf16, Hardware::gpu)
        ->parameter_count();
  };
  EXPECT_EQ(parameters({"model.preset=gpt2"}), 124'439'808);
  EXPECT_EQ(parameters({"model.preset=gpt2", "model.sequence=64"}), 124'439'808);
  EXPECT_EQ(parameters({"model.preset=gpt2", "model.layers=11"}), 124'439'808 - 7'087'872);
  EXPECT_EQ(parameters({"model.preset=Llama2-7B"}), 6'738'415'616);
  EXPECT_EQ(parameters({"model.preset=llama-3-8b"}), 8'030'261'248);
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {R"(did you mean "llama-3-8b")"},
                         [&] { parameters({"model.preset=lama-3-8b"}); }));
}

TEST(JobKeys, AreAllInTheManual) {
  const std::string manual = read_text(std::filesystem::path(BRAID_SOURCE_DIR) / "docs/job-file.md");
  for (const auto& [table, keys] : job_keys()) {
    for (const std::string& key : keys) {
      EXPECT_NE(manual.find("`" + key + "`"), std::string::npos) << table << "." << key;
    }
  }
}

TEST(LearningRate, WarmsUpAndThenDecaysToItsFloor) {
  ScheduleConfig schedule{.type = ScheduleType::linear, .warmup_steps = 4, .decay_steps = 12, .min_lr = 0.2};
  const auto rate = [&](int64_t step) { return learning_rate(1, schedule, step, 100); };
  EXPECT_DOUBLE_EQ(rate(1), 0.25);
  EXPECT_DOUBLE_EQ(rate(4), 1);
  EXPECT_DOUBLE_EQ(rate(6), 0.8);
  EXPECT_DOUBLE_EQ(rate(50), 0.2);
  schedule.type = ScheduleType::cosine;
  EXPECT_DOUBLE_EQ(rate(6), 0.6 + 0.4 * std::sqrt(0.5));
  schedule.decay_steps.reset();
  EXPECT_DOUBLE_EQ(rate(52), 0.6);
  schedule.type = ScheduleType::constant;
  EXPECT_DOUBLE_EQ(rate(100), 1);
}

}  // namespace
}  // namespace braid
