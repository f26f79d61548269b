#include <fmt/ranges.h>

#include "checkpoints/storage/entries.h"
#include "cli/plan/models.h"
#include "config/job_file.h"
#include "config/schema/model_table.h"
#include "config/schema/other_tools.h"
#include "config/schema/resolved.h"
#include "config/schema/schema.h"
#include "config/schema/unknown_keys.h"
#include "helpers.h"
#include "models/families.h"
#include "runtime/optimizer/optimizer.h"
#include "support/files.h"

namespace braid::config {
namespace {

constexpr const char* minimal_job = R"([model]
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

Job read_job(const std::filesystem::path& file, const std::vector<std::string>& assignments,
             JobUse use = JobUse::train) {
  return JobFile({.job_file = file, .job_text = read_bytes(file), .assignments = assignments}, use)
      .provisional();
}

class JobReading : public testing::Test {
 protected:
  Job read(const std::string& extra, const std::vector<std::string>& assignments = {}) const {
    return read_job(scratch_.write("job.toml", minimal_job + extra), assignments);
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

TEST_F(JobReading, HasDefaultsAndPathsRelativeToItself) {
  const Job job = read("");
  EXPECT_EQ(job.data.sources.at(0).train, data::Paths{scratch_ / "corpus.txt"});
  EXPECT_EQ(job.output_dir, scratch_ / "runs/job");
  EXPECT_EQ(job.optimizer.type, OptimizerType::adamw);
  EXPECT_TRUE(job.checkpoint.value_or(checkpoints::CheckpointConfig()).is_automatic);
  EXPECT_FALSE(read("[checkpoint]\nenabled = false\n").checkpoint);
}

TEST_F(JobReading, AQuotedKeyWithDotsIsTheDottedKey) {
  const auto read_after = [&](const std::string& line) {
    return read_job(scratch_.write("job.toml", line + "\n" + minimal_job), {});
  };
  EXPECT_EQ(read_after(R"("lora.rank" = 3)").model.lora.value_or(models::LoraConfig()).rank, 3);
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"job.toml:1", "train.steps is also set at", "job.toml:13"},
                         [&] { read_after(R"("train.steps" = 5)"); }));
}

TEST_F(JobReading, SetTakesTomlValuesAndBareWords) {
  const Job job = read("", {"train.precision=bf16", "optimizer.betas=[0.5, 0.6]", "train.epochs=1.5",
                            "parallel.memory_limit=2GiB", "output.dir=2026-01-02", "checkpoint.every=1e2",
                            "switch=[{after_step=2, zero=3}]"});
  EXPECT_EQ(job.train.precision, Precision::bf16);
  EXPECT_EQ(job.optimizer.betas[1], 0.6);
  EXPECT_FALSE(job.train.steps);
  EXPECT_EQ(job.parallel.memory_limit, int64_t{2} << 30);
  EXPECT_EQ(job.output_dir, scratch_ / "2026-01-02");
  EXPECT_EQ(job.checkpoint.value_or(checkpoints::CheckpointConfig()).every, 100);
  EXPECT_EQ(job.switches.at(0).constraints.zero, 3);
}

TEST_F(JobReading, AnUnknownKeyNamesItsLineAndTheNearestKnownOne) {
  EXPECT_TRUE(refuses("sede = 1\n", {"job.toml:14", "train.sede", "did you mean train.seed?"}));
  EXPECT_TRUE(refuses("batch_size = 1\n", {"did you mean train.batch?"}));
  EXPECT_TRUE(refuses("[parallel]\nexperts = 2\n", {"did you mean parallel.expert?"}));
  EXPECT_TRUE(refuses("lr = 1\n", {"did you mean optimizer.lr?"}));
  EXPECT_TRUE(refuses("[training]\nseed = 1\n", {"unknown table training", "did you mean train?"}));
  EXPECT_TRUE(refuses("[optimiser]\nlr = 1\n", {"unknown table optimiser", "did you mean optimizer?"}));
  EXPECT_TRUE(
      refuses("[[switch]]\nafter_step = 1\ntenser = 2\n", {"job.toml:16", "did you mean switch.tensor?"}));
  EXPECT_TRUE(refuses_set("model.layer=3", {"--set", "did you mean model.layers?"}));
  EXPECT_TRUE(refuses_set("steps=3", {"did you mean train.steps?"}));
}

TEST_F(JobReading, AnotherToolsNameSuggestsTheEquivalentKeyInAnyTable) {
  for (const std::string table : {"", "train.", "optimizer.", "lr_schedule."}) {
    EXPECT_TRUE(refuses_set(table + "learning_rate=1e-4", {"did you mean optimizer.lr?"}));
  }
  EXPECT_TRUE(refuses("gradient_accumulation_steps = 4\n",
                      {"job.toml:14", "did you mean train.batch? It is the global batch"}));
  EXPECT_TRUE(refuses("clip-grad = 1\n", {"did you mean train.clip?"}));
  EXPECT_TRUE(refuses("assistant_only_loss = true\n", {"remove it", "answers alone"}));
  EXPECT_TRUE(refuses("[[switch]]\nmicro_batch_size = 1\n", {"did you mean switch.micro_batch?"}));
  EXPECT_TRUE(refuses("[[data.mix]]\npacking = true\n", {"did you mean data.mix.pack?"}));
}

TEST_F(JobReading, EveryNameOfAnotherToolLeadsToAKeyThatExists) {
  ASSERT_FALSE(names_in_other_tools().empty());
  for (const OtherToolsNames& row : names_in_other_tools()) {
    for (const auto& names : {row.hugging_face, row.megatron}) {
      for (const std::string& name : names) {
        EXPECT_TRUE(refuses_set(name + "=1", {"unknown key " + name, row.key, row.hint}));
      }
    }
    if (!row.key.empty()) {
      EXPECT_NO_THROW(check_keys({{row.key, Setting{.value = true}}})) << row.key;
    }
  }
}

TEST_F(JobReading, ABadValueNamesItselfAndTheRule) {
  EXPECT_TRUE(refuses("clip = \"1\"\n", {"job.toml:14", "train.clip is \"1\"", "without quotes"}));
  EXPECT_TRUE(refuses("epochs = 1\n", {"only one"}));
  EXPECT_TRUE(refuses("steps = 4\n", {"job.toml:14", "not valid TOML"}));
  EXPECT_TRUE(refuses("[switch]\nafter_step = 1\n", {"[[switch]]"}));
  EXPECT_TRUE(
      refuses("[[switch]]\nafter_step = 2\n[[switch]]\nafter_step = 2\n", {"job.toml:17", "come after"}));
  EXPECT_TRUE(refuses_set("model.heads=3", {"must divide model.hidden"}));
  EXPECT_TRUE(refuses_set("model.dropout=1", {"from 0 to 0.999999999999"}));
  EXPECT_TRUE(refuses_set("optimizer.lr=nan", {"optimizer.lr"}));
  EXPECT_TRUE(refuses_set("train.batch=[0.0625, ['a'], []]", {"[ 0.0625, [ 'a' ], [] ]"}));
  EXPECT_TRUE(refuses_set("train.batch=2.5", {"whole number"}));
  EXPECT_TRUE(refuses_set("parallel.zero=4", {"from 0 to 3"}));
  EXPECT_TRUE(refuses_set("parallel.schedule=gpipe", {"zero-bubble"}));
  EXPECT_TRUE(refuses_set("parallel={schedule='1f1b', virtual_stages=2}", {"virtual_stages", "interleaved"}));
  EXPECT_TRUE(refuses_set("parallel.zero_group=1", {"zero = 0"}));
  EXPECT_TRUE(refuses_set("parallel.memory_limit=8", {"unit"}));
  EXPECT_TRUE(refuses_set("train.precision=fp8", {"\"bf16\""}));
  EXPECT_TRUE(refuses_set("train.steps", {"no value"}));
  EXPECT_TRUE(refuses_set("train=3", {"must be a table"}));
}

TEST_F(JobReading, CheckpointsAreSpacedInStepsOrInTime) {
  const auto table = [&](const std::string& keys) {
    return read("[checkpoint]\n" + keys).checkpoint.value_or(checkpoints::CheckpointConfig());
  };
  EXPECT_EQ(table(R"(every = "10m")").every_seconds, 600);
  EXPECT_EQ(table("grace = 25").grace_seconds, 25);
  EXPECT_EQ(table(R"(grace = "2 min")").grace_seconds, 120);
  EXPECT_TRUE(refuses_set("checkpoint.every=often", {"checkpoint.every", "unit"}));
  EXPECT_TRUE(refuses_set("checkpoint.grace=-1", {"from 0"}));
  EXPECT_TRUE(refuses_set("checkpoint.replicas=0", {"checkpoint.replicas"}));
  EXPECT_TRUE(refuses_set("checkpoint.storage=local", {"node-local"}));
  EXPECT_TRUE(refuses_set("checkpoint.shared_every=2", {"checkpoint.shared_dir"}));
}

// The digests of stored checkpoints depend on these. A new key must not appear while it has its default.
TEST_F(JobReading, AJobOfDefaultsIsIdentifiedAsInStoredCheckpoints) {
  const SettingTexts expected = {{"data.format", "text"},
                                 {"data.shuffle", "true"},
                                 {"lr_schedule.min_lr", "0"},
                                 {"lr_schedule.type", "constant"},
                                 {"lr_schedule.warmup_steps", "0"},
                                 {"model.dropout", "0"},
                                 {"model.family", "gpt2"},
                                 {"model.heads", "2"},
                                 {"model.hidden", "8"},
                                 {"model.layers", "2"},
                                 {"model.sequence", "4"},
                                 {"model.vocab", "256"},
                                 {"optimizer.betas", "[0.9, 0.95]"},
                                 {"optimizer.eps", "1e-08"},
                                 {"optimizer.lr", "0.001"},
                                 {"optimizer.momentum", "0"},
                                 {"optimizer.type", "adamw"},
                                 {"optimizer.weight_decay", "0.1"},
                                 {"train.batch", "2"},
                                 {"train.clip", "1"},
                                 {"train.loss_scale", "65536"},
                                 {"train.loss_scale_window", "1000"},
                                 {"train.seed", "0"}};
  EXPECT_EQ(checkpoints::settings_digest(resolved_settings(read(""), Precision::bf16)),
            checkpoints::short_checksum(fmt::to_string(expected)));
}

TEST_F(JobReading, EachChangedKeyHasItsResumeRule) {
  const SettingTexts saved = resolved_settings(read(""), Precision::fp32);
  const SettingTexts now = resolved_settings(
      read("", {"model.heads=4", "model.sequence=5", "data.shuffle=false", "train.seed=1", "train.batch=4",
                "lr_schedule.start_lr=1e-5", "optimizer.nesterov=false", "train.steps=9", "parallel.zero=1"}),
      Precision::fp32);
  const auto changed = [&](ResumeRule rule) {
    return fmt::to_string(fmt::join(changed_keys(saved, now, rule), " "));
  };
  EXPECT_TRUE(fixed_model_keys_differ(saved, now));
  EXPECT_EQ(changed(ResumeRule::refused), "");
  EXPECT_EQ(changed(ResumeRule::needs_allow_data), "data.shuffle model.sequence");
  EXPECT_EQ(changed(ResumeRule::needs_allow_seed), "train.seed");
  EXPECT_EQ(changed(ResumeRule::needs_allow_batch), "train.batch");
  EXPECT_EQ(changed(ResumeRule::branches), "lr_schedule.start_lr model.heads");
  EXPECT_EQ(changed(ResumeRule::no_effect), "parallel.zero train.steps");
  EXPECT_EQ(resume_rule("data.mix.2.train"), ResumeRule::no_effect);
  EXPECT_EQ(resume_rule("data.mix.2.weight"), ResumeRule::branches);
}

TEST_F(JobReading, TrainingSettingsComeBackFromAManifest) {
  const Job job = read("", {"train.epochs=1e-5", "optimizer={type='lamb', betas=[0.5, 0.6], lr=3e-5}",
                            "lr_schedule={type='cosine', stairs=[1, 2], counts='updates', first_lr=0}"});
  SettingTexts saved = resolved_settings(job, Precision::fp16);
  const TrainingSettings training = training_from_settings(saved);
  Job again = read("");
  again.train = training.train;
  again.optimizer = training.optimizer;
  again.lr_schedule = training.lr_schedule;
  EXPECT_EQ(resolved_settings(again, Precision::fp16), saved);
  EXPECT_EQ(training.train.precision, Precision::fp16);

  saved["train.device"] = "abacus";
  EXPECT_EQ(training_from_settings(saved).train.batch, 2);
}

TEST_F(JobReading, RanksCompareWhetherAPathIsSetButNotItsValue) {
  const auto compared = [&](const std::string& assignment) { return read("", {assignment}).settings; };
  EXPECT_EQ(compared("data.validation=a"), compared("data.validation=b"));
  EXPECT_NE(compared("data.validation=a"), read("").settings);
  EXPECT_NE(compared("data.validation=0.1"), compared("data.validation=0.2"));
  EXPECT_EQ(compared("output.dir=a"), read("").settings);
  EXPECT_EQ(compared("data.cache=a"), read("").settings);
}

TEST_F(JobReading, ATokenizerOfBytesCountsAsGiven) {
  EXPECT_FALSE(read("").data.is_tokenizer_given);
  const data::DataConfig data = read("", {"data.tokenizer=bytes"}).data;
  EXPECT_TRUE(data.is_tokenizer_given);
  EXPECT_FALSE(data.tokenizer);
}

// Otherwise a resume would not show that it has changed.
TEST_F(JobReading, EveryKeyIsAmongTheResolvedSettings) {
  scratch_.write("config.json", R"({"model_type": "opt", "num_attention_heads": 2})");
  std::filesystem::create_directory(scratch_ / "classifier");
  scratch_.write("classifier/constants.safetensors", std::string("\2\0\0\0\0\0\0\0{}", 10));
  scratch_.write("classifier/graph.json", R"({"format": "braid-graph", "version": 1, "name": "Classifier",
    "task": "sequence_classification", "vocab": 256, "classes": 2, "positions": [1, 8],
    "fields": [{"name": "tokens", "shape": ["positions"]}, {"name": "length", "shape": []},
               {"name": "labels", "shape": []}],
    "parameters": [{"name": "w", "shape": [2], "block": 0, "tensor": "w"}],
    "blocks": [{"name": "a", "kind": "a", "nodes": [{"op": "braid.weight", "args": {"parameter": "w"}}],
                "outputs": {"loss": 0}}]})");
  const std::vector<std::vector<std::string>> jobs = {
      {"model={from='classifier'}", "data.format=jsonl", "data.text_field=a", "data.text_pair_field=b",
       "data.label_field=c"},
      {"model.mlp=8", "model.tie_embeddings=false", "model.weights=a", "model.kv_heads=1",
       "model.positions=9", "model.activation=relu", "model.attention_dropout=0.1",
       "model.embedding_dropout=0.2", "model.norm_eps=0.1", "data.format=tokens", "data.dtype=uint8",
       "data.samples=1", "train.eval_samples=1", "lr_schedule.decay_steps=9", "checkpoint.grace=1",
       "checkpoint.shared_dir=b", "output.trace_step=1", "parallel.zero=2", "switch=[{after_step=2}]"},
      {"optimizer={type='sgd', momentum=0.5, nesterov=true, decay='all'}", "output.print_every=2",
       "output.breakdown=true", "checkpoint.keep_best=false"},
      {"optimizer={type='lamb', bias_correction=false}",
       "lr_schedule={warmup_shape='log', start_lr=1, first_lr=0, delay_steps=1, decay_start=2, stairs=[0, "
       "1], tail_rate=1, beta1=[0.9, 0.8], beta1_tail_rate=1, counts='updates'}"},
      {"model.family=mistral",
       "model.head_size=2",
       "model.pad_token=1",
       "model.window=2",
       "model.rope_theta=9",
       "model.rope_factor=2",
       "model.rope_original_positions=2",
       "model.rope_low_turns=2",
       "model.rope_high_turns=3",
       "data.format=jsonl",
       "data.pack=false",
       "data.overlong=drop",
       "data.chat_template=chatml",
       "data.text_field=a",
       "data.prompt_field=b",
       "data.completion_field=c",
       "data.messages_field=d",
       "data.role_field=e",
       "data.content_field=f",
       "data.tokenizer=.",
       "data.end_token=1"},
      {"model.family=phi3", "model.rope_type=longrope", "model.rope_original_positions=2",
       "model.rope_truncate=false", "model.rope_attention_factor=2", "model.rope_short_factors=[1]",
       "model.rope_long_factors=[2.5]", "model.rope_fraction=0.5"},
      {"model.family=gemma2", "model.global_every=3", "model.query_scalar=99", "model.attention_cap=9",
       "model.logit_cap=0"},
      {"model.family=gemma3", "model.rope_local_theta=9"},
      {"model.family=granite", "model.attention_multiplier=9", "model.embedding_multiplier=9",
       "model.residual_multiplier=9", "model.logits_scaling=9"},
      {"model.family=opt", "model.from=.", "model.post_norm=true", "model.embedding_size=4"},
      {"model.freeze=['head.*']", "lora={dropout=0.1, rslora=true}"},
      {"model.family=qwen3_moe", "model.experts=5", "model.active_experts=3", "model.balance_loss=0.1",
       "model.expert_mlp=7", "model.normalize_routing=false", "model.experts_every=2",
       "model.dense_layers=[0]"},
      {"model.family=bert", "model.token_types=3", "data.mask_token=1", "data.mask_rate=0.2"},
      {"model.family=t5", "model.decoder_layers=1", "model.target_sequence=9", "model.position_buckets=4",
       "model.max_distance=9", "model.scale_output=false", "data.span_length=2"},
      {"model={family='wideresnet', depth=10, width=1, classes=20, image_size=9, norm_group=2}",
       "data.format=cifar100", "data.labels=coarse", "data.augment=false"},
      {"model={preset='wideresnet-2.4b'}", "data={format='synthetic', mix=[{}, {weight=2}]}"}};
  std::map<std::string, std::string> resolved;
  std::map<std::string, std::string> given;
  for (const auto& assignments : jobs) {
    const Job job = read("", assignments);
    resolved.merge(resolved_settings(job, Precision::bf16));
    given.insert(job.settings.begin(), job.settings.end());
  }
  // Reading it would need the files of an adapter and of a tokenizer.
  Job adapted = read("[lora]");
  adapted.adapter_folder = "adapter";
  adapted.model.new_tokens.texts = {"<tool>"};
  resolved.merge(resolved_settings(adapted, Precision::bf16));
  const std::set<std::string> without_effect = {"model.preset", "train.epochs", "data.cache",
                                                "data.mix",     "data.weight",  "checkpoint.enabled",
                                                "data.python",  "data.workers"};
  for (const auto& [table, keys] : job_keys()) {
    for (const std::string& key : keys) {
      const std::string name = fmt::format("{}.{}", table, key);
      if (table == "parallel" || table == "switch" || table == "data.mix" || without_effect.contains(name)) {
        continue;
      }
      // All such keys share one mechanism, so a new one need not be added to the jobs above.
      const JobKeyInfo* entry = find_job_key(name);
      if (entry != nullptr && entry->manifest == InManifest::unless_default && !given.contains(name)) {
        continue;
      }
      EXPECT_TRUE(resolved.contains(name)) << name;
    }
  }
  EXPECT_EQ(resolved.at("data.mix.2.weight"), "2");
  EXPECT_EQ(resolved.at("output.dir"), scratch_ / "runs/job");
  EXPECT_EQ(resolved.at("checkpoint.dir"), scratch_ / "runs/job/checkpoints");
  EXPECT_EQ(resolved.at("parallel.zero"), "2");
  EXPECT_EQ(resolved.at("train.precision"), "bf16");
  EXPECT_EQ(resolved.at("switch.1.after_step"), "2");
}

TEST_F(JobReading, AKeyOfAnotherFamilyOrFormatIsRefused) {
  EXPECT_TRUE(refuses_set("model.window=3", {"gpt_neo, mistral"}));
  EXPECT_TRUE(refuses_set("model.depth=16", {"wideresnet"}));
  EXPECT_TRUE(refuses_set("data.pack=false", {"jsonl"}));
  EXPECT_TRUE(refuses_set("data.format=cifar10", {"needs text or tokens"}));
  EXPECT_TRUE(refuses_set("data.mask_rate=0.2", {"BERT"}));
  EXPECT_TRUE(refuses_set("model={family='wideresnet', depth=17, width=1, classes=2}",
                          {"4 more than a multiple of 6"}));
  EXPECT_TRUE(refuses("[[data.mix]]\ntrain = 'a'\n", {"data.train", "[[data.mix]]"}));
  EXPECT_TRUE(refuses("[[data.mix]]\nwieght = 1\n", {"job.toml:15", "did you mean data.mix.weight?"}));
}

TEST_F(JobReading, EveryPresetComesBackFromItsSettings) {
  for (const auto& [name, preset] : models::presets()) {
    const auto settings = model_settings(preset);
    EXPECT_EQ(model_settings(model_from_settings(settings, name)), settings) << name;
  }
}

TEST(Presets, HaveThePublishedSizesAndYieldToOtherKeys) {
  const Scratch scratch;
  const auto file = scratch.write("job.toml", "[train]\nbatch = 1\n");
  const auto parameters = [&](const std::vector<std::string>& assignments) {
    return cli::spec_for(read_job(file, assignments, JobUse::plan).model, Precision::bf16, cli::Hardware::gpu)
        ->parameter_count();
  };
  EXPECT_EQ(parameters({"model.preset=gpt2"}), 124'439'808);
  EXPECT_EQ(parameters({"model.preset=gpt2", "model.sequence=64"}), 124'439'808);
  EXPECT_EQ(parameters({"model.preset=gpt2", "model.layers=11"}), 124'439'808 - 7'087'872);
  EXPECT_EQ(parameters({"model.preset=Llama2-7B"}), 6'738'415'616);
  EXPECT_EQ(parameters({"model.preset=llama-3-8b"}), 8'030'261'248);
  EXPECT_EQ(parameters({"model.preset=llama-3-8b", "model.family=opt"}),
            parameters({"model.preset=llama-3-8b", "model.family=opt", "model.heads=16"}))
      << "OPT has no grouped heads, so their count changes no size";
  EXPECT_TRUE(fails_with(ExitStatus::bad_input, {R"(did you mean "llama-3-8b")"},
                         [&] { parameters({"model.preset=lama-3-8b"}); }));
}

TEST(LearningRate, WarmsUpAndThenDecaysToItsFloor) {
  ScheduleConfig schedule{.type = ScheduleType::linear, .warmup_steps = 4, .decay_steps = 12, .min_lr = 0.2};
  const auto rate = [&](int64_t step) { return runtime::learning_rate(1, schedule, step, 100); };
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
}  // namespace braid::config
