// What follows from the declarations of a family's keys.
#include "config/schema/model_table.h"
#include "config/toml/toml.h"
#include "helpers.h"
#include "parallel/nn/model.h"
#include "runtime/autotune/profile_store.h"

namespace braid::models {
namespace {

using Assignments = std::vector<std::string>;

ModelConfig model_with(const Assignments& assignments) {
  config::Settings settings;
  for (const std::string& assignment : assignments) {
    config::apply_assignment(settings, "model." + assignment);
  }
  return config::read_model({settings, "model", "job.toml"});
}

bool blocks_a_resume(const std::string& preset, const std::string& change) {
  return config::fixed_model_keys_differ(config::model_settings(model_with({"preset=" + preset})),
                                         config::model_settings(model_with({"preset=" + preset, change})));
}

TEST(Families, HaveHelpAndADefaultOfTheRightTypeForEachKey) {
  ASSERT_GE(all_families().size(), 15);
  for (const Family& family : all_families()) {
    EXPECT_NO_THROW(completed({.family = family.name})) << family.name;
    for (const ModelKey& key : family.keys) {
      EXPECT_FALSE(key.help.empty()) << family.name << " " << key.name;
    }
  }
}

TEST(Families, SaveTheirOwnKeysOnlyWhereTheyDifferFromTheDefault) {
  const auto settings =
      config::model_settings(model_with({"preset=t5-small", "max_distance=99", "position_buckets=32"}));
  EXPECT_EQ(settings.at("model.max_distance"), "99");
  EXPECT_FALSE(settings.contains("model.position_buckets"));
}

TEST(Families, KeepOnlyTheKeysOfAnotherFamilysPresetThatTheyTake) {
  EXPECT_EQ(config::model_settings(model_with({"preset=llama-3-8b", "family=qwen2"})).at("model.rope_theta"),
            "500000");
  EXPECT_EQ(model_with({"preset=llama-3-8b", "family=GPT-Neo"}).kv_heads, 0);
}

TEST(Families, ReadLongRopesFactorsBackFromAManifest) {
  const auto settings = config::model_settings(model_with(
      {"preset=phi-4-mini", "rope_type=longrope", "rope_long_factors=[1, 1.0700000524520874, 1e20]"}));
  const ModelConfig read = config::model_from_settings(settings, "manifest.json");
  EXPECT_EQ(family_named("phi3").find_key("rope_long_factors")->field.get(read),
            ModelValue(std::vector{1.0, 1.0700000524520874, 1e20}));
}

TEST(Families, RefuseRopeScalingThatLacksItsKeys) {
  const auto refuses = [](Assignments keys, const std::string& words) {
    keys.emplace_back("preset=llama-3-8b");
    return fails_with(ExitStatus::bad_input, {words},
                      [&] { build_model(model_with(keys), Precision::fp32); });
  };
  EXPECT_TRUE(refuses({"rope_type=yarn"}, "needs model.rope_original_positions"));
  EXPECT_TRUE(refuses({"rope_type=yarn", "rope_original_positions=9", "rope_theta=1"}, "more than 1"));
  EXPECT_TRUE(
      refuses({"rope_type=longrope", "rope_original_positions=9", "rope_long_factors=[1, 2]"}, "both lists"));
  EXPECT_TRUE(refuses({"rope_short_factors=[1, 0]"}, "model.rope_short_factors"));
}

TEST(Families, SayWhichKeysAResumeMayChange) {
  EXPECT_TRUE(blocks_a_resume("llama-3-8b", "rope_theta=9"));
  EXPECT_TRUE(blocks_a_resume("llama-3-8b", "family=mistral"));
  EXPECT_TRUE(blocks_a_resume("gemma-2-2b", "logit_cap=0"));
  EXPECT_TRUE(blocks_a_resume("qwen3-8b", "rope_type=yarn"));
  EXPECT_TRUE(blocks_a_resume("opt-125m", "post_norm=true"));
  EXPECT_FALSE(blocks_a_resume("opt-125m", "post_norm=false"));
  EXPECT_FALSE(blocks_a_resume("opt-125m", "dropout=0.1"));
  EXPECT_FALSE(blocks_a_resume("t5-small", "target_sequence=9"));
}

TEST(Families, SayWhichKeysAProfileDependsOn) {
  const ModelConfig model = model_with({"preset=llama-3-8b", "layers=3", "rope_factor=2", "dropout=0.3"});
  EXPECT_EQ(runtime::profile_subject(model, Precision::bf16),
            "llama in bf16 with some dropout, heads 32, hidden 4096, kv_heads 8, mlp 14336, sequence 8192, "
            "vocab 128256");
}

}  // namespace
}  // namespace braid::models
