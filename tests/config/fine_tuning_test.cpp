// `model.freeze`, [lora] and PEFT's adapter_config.json: what is read, recorded and refused.
#include "config/resume_check.h"
#include "config/schema/model_table.h"
#include "config/schema/resolved.h"
#include "config/toml/toml.h"
#include "helpers.h"
#include "models/hugging_face/peft_config.h"
#include "parallel/nn/model.h"

namespace braid::config {
namespace {

Job fine_tuning_job(const std::vector<std::string>& assignments) {
  Settings settings = parse_toml(
      "model = {family='llama', layers=2, hidden=8, heads=2, vocab=256, sequence=4}\ntrain.batch = 1",
      "job.toml");
  apply_assignments(settings, assignments);
  return job_from(settings, "job.toml", JobUse::plan);
}

testing::AssertionResult is_refused(const std::string& assignment, std::initializer_list<std::string> words) {
  return fails_with(ExitStatus::bad_input, words,
                    [&] { models::build_model(fine_tuning_job({assignment}).model, Precision::fp32); });
}

checkpoints::Manifest fine_tuning_manifest(const std::vector<std::string>& assignments) {
  const Job job = fine_tuning_job(assignments);
  checkpoints::Manifest manifest{.job = model_settings(job.model)};
  const auto model = models::build_model(job.model, Precision::fp32);
  for (const ParameterSpec& parameter : model->spec().parameters) {
    manifest.shapes[parameter.name] = parameter.shape;
  }
  return manifest;
}

models::PeftConfig peft_config_with(const std::string& members) {
  return models::parse_peft_config(
      fmt::format(R"({{"peft_type": "LORA", "target_modules": ["q_proj"], {}}})", members), "adapter.json");
}

TEST(FineTuning, RefusesPatternsAndTargetsThatDoNotFitTheModel) {
  EXPECT_TRUE(is_refused("model.freeze=['embedding.*', 'layers.0.*']",
                         {"model.freeze", "\"layers.0.*\"", "layer.0.attention.q.weight"}));
  EXPECT_TRUE(is_refused("model.freeze='*'", {"nothing to train"}));
  EXPECT_TRUE(is_refused("model.freeze=[1]", {"model.freeze", "list of names"}));
  EXPECT_TRUE(is_refused("lora.targets=['q_proj', 'query']", {"lora.targets", "\"query\"", "\"gate_proj\""}));
  EXPECT_TRUE(is_refused("lora.targets=['proj']", {"no such layer"}));
  EXPECT_TRUE(is_refused("lora.targets=q_proj", {"whole name", R"(write ["q_proj"])"}));
  EXPECT_TRUE(is_refused("lora.targets=['lm_head']", {"lm_head", "only linear layers"}));
  EXPECT_TRUE(is_refused("lora.targets='.*'", {"model.embed_tokens", "only linear layers"}));
  EXPECT_TRUE(is_refused("lora.targets='*_proj'", {"lora.targets", "not a regular expression"}));
  EXPECT_TRUE(is_refused("lora.targets=[]", {"lora.targets", "all-linear"}));
  EXPECT_TRUE(is_refused("lora.rank=0", {"lora.rank"}));
  EXPECT_TRUE(is_refused("lora.from=nowhere", {"lora.from", "there is no folder"}));
  EXPECT_TRUE(is_refused("lora.from=.", {"lora.from", "adapter_config.json"}));
  EXPECT_TRUE(is_refused("lora.targets=['all-linear']", {"without the brackets"}));
  EXPECT_TRUE(is_refused("lora.r=4", {"did you mean lora.rank"}));
  EXPECT_TRUE(is_refused("lora.target_modules=['q']", {"did you mean lora.targets"}));
}

TEST(FineTuning, SettingsSurviveAManifest) {
  for (const char* targets : {"'all-linear'", "['v_proj', 'q_proj']", R"('.*\.1\.self_attn\.(q|"k)_proj')"}) {
    const models::ModelConfig given =
        fine_tuning_job(
            {"model.freeze=['*.lora_A']",
             fmt::format("lora={{rank=3, alpha=0.5, dropout=0.1, rslora=true, targets={}}}", targets)})
            .model;
    const models::ModelConfig again = model_from_settings(model_settings(given), "manifest.json");
    EXPECT_EQ(again.freeze, given.freeze);
    const models::LoraConfig lora = again.lora.value_or(models::LoraConfig());
    EXPECT_EQ(lora.targets, given.lora.value_or(models::LoraConfig()).targets);
    EXPECT_EQ(lora.scale(), 0.5 / std::sqrt(3));
    EXPECT_EQ(lora.dropout, 0.1);
  }
}

TEST(FineTuning, ResumeKeepsWhatTheStateDependsOn) {
  const checkpoints::Manifest saved = fine_tuning_manifest({"lora.rank=2"});
  const auto resume = [&](const char* change) {
    carry_over(saved, fine_tuning_manifest({"lora.rank=2", change}), 0, {}, "step");
  };
  resume("lora.dropout=0.5");
  for (const std::string change : {"lora.rank=3", "lora.alpha=3", "lora.rslora=true",
                                   "lora.targets=['q_proj']", "model.freeze=['*.lora_A']"}) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {change.substr(0, change.find('=')) + " was"},
                           [&] { resume(change.c_str()); }));
  }
}

TEST(FineTuning, InitialWeightsMayLackAdaptersButNotHaveOthers) {
  const checkpoints::Manifest plain = fine_tuning_manifest({"model.freeze='head.*'"});
  const checkpoints::Manifest adapted = fine_tuning_manifest({"lora.rank=2"});
  require_same_model(plain, adapted, "step");
  require_same_model(adapted, fine_tuning_manifest({"lora.rank=2", "lora.dropout=0.1"}), "step");
  for (const checkpoints::Manifest& other :
       {plain, fine_tuning_manifest({"lora.rank=3"}), fine_tuning_manifest({"lora={rank=2, alpha=1}"})}) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"adapters", "braid checkpoint export"},
                           [&] { require_same_model(adapted, other, "step"); }));
  }
}

TEST(PeftConfig, HasPeftsDefaultsAndIgnoresWhatIsNotSet) {
  const models::LoraConfig lora =
      peft_config_with(R"("new_option": null, "other": false, "third": [], "rank_pattern": {"q_proj": 8})")
          .lora;
  EXPECT_EQ(lora.rank, 8);
  EXPECT_EQ(lora.scale(), 1);
}

TEST(PeftConfig, RefusesEachOptionThatItDoesNotFollow) {
  for (const std::string member :
       {R"("use_dora": true)", R"("bias": "all")", R"("lora_bias": true)",
        R"("modules_to_save": ["lm_head"])",
        R"("target_parameters": ["gate.weight"], "rank_pattern": {"gate": 4})",
        R"("rank_pattern": {"q_proj": 4})", R"("alpha_pattern": {"q_proj": 4})",
        R"("target_parameters": ["a"])", R"("init_lora_weights": "pissa")",
        R"("trainable_token_indices": [0])", R"("task_type": "SEQ_CLS")", R"("layer_replication": [[0, 2]])",
        R"("new_option": 0)", R"("r": 0)", R"("lora_alpha": -1)", R"("lora_dropout": 1)",
        R"("layers_to_transform": "all")"}) {
    EXPECT_TRUE(fails_with(ExitStatus::bad_input, {"adapter.json", member.substr(1, member.find("\":") - 1)},
                           [&] { peft_config_with(member); }));
  }
}

}  // namespace
}  // namespace braid::config
