#include "config/schema/resolved.h"

#include "config/schema/data_table.h"
#include "config/schema/lora_table.h"
#include "config/schema/model_table.h"
#include "config/schema/schema.h"
#include "config/toml/toml.h"

namespace braid::config {
namespace {

template <class Config>
Config config_from(const SettingTexts& saved, const std::string& table, const JobKeys<Config>& keys) {
  Config config;
  for (const JobKey<Config>& key : keys) {
    const auto found = saved.find(table + "." + key.name);
    if (found == saved.end()) {
      continue;
    }
    try {
      const Settings one{{found->first, parse_setting(found->second, "")}};
      key.value.read(Section(one, table, {}), key.name, config);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a later release may accept more values.
    }
  }
  return config;
}

// Which keys a resume refuses depends on the family, so `fixed_model_keys_differ` checks those.
ResumeRule model_resume_rule(std::string_view name) {
  if (name == "sequence") {
    return ResumeRule::needs_allow_data;
  }
  if (name == "freeze" || name == "add_tokens") {
    return ResumeRule::refused;
  }
  // A user's model may have a key that is named as one of the paths in [data], such as `tokenizer`.
  const JobKeyInfo* namesake = find_job_key(fmt::format("data.{}", name));
  const bool is_path =
      name == "from" || name == "weights" || (namesake != nullptr && namesake->path != PathKind::not_a_path);
  return is_path ? ResumeRule::no_effect : ResumeRule::branches;
}

}  // namespace

SettingTexts resolved_settings(const Job& job, Precision precision) {
  SettingTexts texts = model_settings(job.model);
  for (const auto& [key, path] :
       {std::pair("model.from", job.model_folder), std::pair("model.weights", job.initial_weights),
        std::pair("lora.from", job.adapter_folder)}) {
    if (const auto text = PathValue::text(path)) {
      texts[key] = *text;
    }
  }
  if (job.adapter_folder) {
    texts[adapter_checksum_key] = job.adapter_checksum;
  }
  record_data(texts, job);
  TrainConfig train = job.train;
  train.precision = precision;
  record_keys(texts, "train", train_keys(), train);
  record_keys(texts, "optimizer", optimizer_keys(), job.optimizer);
  record_keys(texts, "lr_schedule", lr_schedule_keys(), job.lr_schedule);
  if (job.checkpoint) {
    record_keys(texts, "checkpoint", checkpoint_keys(), CheckpointTable(*job.checkpoint));
  }
  record_keys(texts, "output", output_keys(), job);
  for (const auto& [key, text] : job.settings) {
    const bool is_in_switch = key.starts_with("switch.") && key.rfind('.') != key.find('.');
    if (key.starts_with("parallel.") || is_in_switch) {
      texts[key] = text;
    }
  }
  return texts;
}

TrainingSettings training_from_settings(const SettingTexts& saved) {
  return {.train = config_from(saved, "train", train_keys()),
          .optimizer = config_from(saved, "optimizer", optimizer_keys()),
          .lr_schedule = config_from(saved, "lr_schedule", lr_schedule_keys())};
}

ResumeRule resume_rule(std::string_view key) {
  if (const JobKeyInfo* entry = find_job_key(key)) {
    return entry->resume;
  }
  if (constexpr std::string_view model = "model."; key.starts_with(model)) {
    return model_resume_rule(key.substr(model.size()));
  }
  for (const char* prefix :
       {"parallel.", "switch.", "checkpoint.", "output.", "train.eval_", adapter_checksum_key}) {
    if (key.starts_with(prefix)) {
      return ResumeRule::no_effect;
    }
  }
  return ResumeRule::branches;
}

bool affects_training(std::string_view key) { return resume_rule(key) != ResumeRule::no_effect; }

std::vector<std::string> changed_keys(const SettingTexts& saved, const SettingTexts& now, ResumeRule rule) {
  SettingTexts either = saved;
  either.insert(now.begin(), now.end());
  std::vector<std::string> changed;
  for (const auto& [key, text] : either) {
    const bool is_same = saved.contains(key) && now.contains(key) && now.at(key) == text;
    if (!is_same && resume_rule(key) == rule) {
      changed.push_back(key);
    }
  }
  return changed;
}

}  // namespace braid::config
