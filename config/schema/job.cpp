#include "config/schema/job.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "config/schema/data_table.h"
#include "config/schema/lora_table.h"
#include "config/schema/model_table.h"
#include "config/schema/new_tokens.h"
#include "config/schema/schema.h"
#include "config/schema/unknown_keys.h"
#include "config/toml/toml.h"
#include "models/common/imported_family.h"
#include "models/families.h"
#include "models/hugging_face/graph_modules.h"
#include "support/files.h"
#include "support/machine.h"

namespace braid::config {
namespace {

TrainConfig read_train(const Section& section, JobUse use) {
  TrainConfig train;
  read_keys(section, train_keys(), train);
  if (train.steps && train.epochs) {
    throw section.reject("epochs", "train.steps is set too; give only one of them");
  }
  if (!train.epochs && use == JobUse::train) {
    section.require("steps");
  }
  section.refuse_unless(train.is_dpo(), "dpo_beta", "objective = \"dpo\"");
  return train;
}

// Dropout would make the model differ from its reference before any training, so a job must ask for it.
void prepare_for_dpo(const Section& train, const Section& model, const Section& lora,
                     models::ModelConfig& config) {
  if (!models::can_pack(config) || models::task_of(config) != Task::next_token) {
    throw train.reject("objective", fmt::format("DPO needs one of Braid's causal language models, or an "
                                                "imported one whose samples can be packed, and {} is not one",
                                                models::model_name(config)));
  }
  if (!models::saved_modules(config).empty()) {
    throw train.reject("objective",
                       "DPO's reference is the model without its adapters, so no module may train in full; "
                       "remove lora.modules_to_save");
  }
  if (config.imported) {
    config.imported = models::without_dropout(*config.imported);
  }
  if (!model.has("dropout")) {
    config.dropout = 0;
  }
  if (!model.has("attention_dropout")) {
    config.attention_dropout = -1;
  }
  if (!model.has("embedding_dropout")) {
    config.embedding_dropout = -1;
  }
  if (config.lora && !lora.has("dropout")) {
    config.lora->dropout = 0;
  }
}

OptimizerConfig read_optimizer(const Section& section, const Job& job) {
  OptimizerConfig optimizer{.lr = default_lr(job.model_folder.has_value(), job.train.is_dpo())};
  read_keys(section, optimizer_keys(), optimizer);
  if (optimizer.type == OptimizerType::adamw && !section.has("weight_decay")) {
    optimizer.weight_decay = 0.1;
  }
  if (optimizer.trust_bounds[0] > optimizer.trust_bounds[1]) {
    throw section.reject("trust_bounds", "the lower bound comes first");
  }
  section.refuse_unless(optimizer.type == OptimizerType::sgd, "momentum", "type = \"sgd\"");
  section.refuse_unless(optimizer.momentum > 0 || !optimizer.nesterov, "nesterov", "SGD with momentum");
  return optimizer;
}

std::optional<checkpoints::CheckpointConfig> read_checkpoint(const Section& section,
                                                             const std::filesystem::path& output_dir) {
  CheckpointTable table;
  table.dir = output_dir / "checkpoints";
  // If a folder that the user has chosen is not shared, a mount is probably missing.
  if (section.has("dir")) {
    table.storage = checkpoints::CheckpointStorage::shared;
  }
  read_keys(section, checkpoint_keys(), table);
  if (is_in_bucket(table.dir) && table.storage == checkpoints::CheckpointStorage::node_local) {
    throw section.reject(
        "storage",
        "checkpoint.dir is in a bucket; put the bucket in checkpoint.shared_dir, and a folder "
        "on the nodes' disks in checkpoint.dir");
  }
  if (is_in_bucket(table.dir) && table.dir == table.shared_dir) {
    throw section.reject("shared_dir", "that is checkpoint.dir; name another folder, or leave it out");
  }
  section.refuse_unless(table.shared_dir.has_value(), "shared_every", "a job with checkpoint.shared_dir");
  return table.enabled ? std::optional<checkpoints::CheckpointConfig>(table) : std::nullopt;
}

std::optional<std::filesystem::path> profile_cache() {
  if (const auto chosen = environment_variable("BRAID_PROFILE_CACHE")) {
    return chosen == "off" ? std::nullopt : std::optional<std::filesystem::path>(*chosen);
  }
  return user_cache("profiles");
}

// A local folder of that name takes precedence.
std::optional<models::HubModel> hub_model_of(const Section& section) {
  const auto folder = section.path("from");
  const std::string name = section.text("from").value_or("");
  if (!folder || !models::is_hub_name(name) || !is_absent(*folder)) {
    return std::nullopt;
  }
  try {
    return models::fetch_hub_model(name);
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) {
      throw;
    }
    throw section.reject("from", fmt::format("{} is not a folder, and {}", folder->string(), error.what()));
  }
}

// The schema does not have the keys of [model], or those of users' data formats.
PathKind path_kind(const std::string& key, const Job& job) {
  if (const JobKeyInfo* entry = find_job_key(key); entry != nullptr && entry->path != PathKind::not_a_path) {
    return entry->path;
  }
  const std::string name = key.substr(key.rfind('.') + 1);
  if (name == "dir" || key == "output") {
    return PathKind::per_node;
  }
  const auto declares_path = [&](const Options& options) {
    const auto found = options.values.find(name);
    return found != options.values.end() && std::holds_alternative<std::filesystem::path>(found->second);
  };
  const bool is_model_path =
      key.starts_with("model.") && (name == "from" || name == "weights" || declares_path(job.model.options));
  const bool is_data_path = key.starts_with("data.") && std::ranges::any_of(job.data.sources, declares_path,
                                                                            &data::SourceConfig::options);
  return is_model_path || is_data_path ? PathKind::path : PathKind::not_a_path;
}

// A key that is always recorded counts too: in the [data] table of a mix, no member holds its value.
bool is_recorded_as_given(const std::string& key) {
  const JobKeyInfo* entry = find_job_key(key);
  return entry == nullptr || entry->manifest == InManifest::as_given || entry->manifest == InManifest::always;
}

// Fills in `job.settings` and `job.data_as_given`.
void keep_given_texts(const Settings& settings, Job& job) {
  for (const auto& [key, setting] : settings) {
    const PathKind kind = path_kind(key, job);
    if (kind == PathKind::per_node) {
      continue;
    }
    const bool is_path = kind == PathKind::path || (kind == PathKind::path_or_number && !setting.number());
    job.settings[key] = is_path ? "a path" : setting.text;
    if (key.starts_with("data.") && !is_path && !setting.is_table() && is_recorded_as_given(key)) {
      job.data_as_given[key] = setting.text;
    }
  }
  if (job.model_folder) {
    job.settings["the model in model.from"] = fmt::to_string(model_settings(job.model));
  }
  if (job.adapter_folder) {
    job.settings["the adapter in lora.from"] = job.adapter_checksum;
  }
}

ScheduleConfig read_schedule(const Section& section, double lr) {
  ScheduleConfig schedule;
  read_keys(section, lr_schedule_keys(), schedule);
  if (schedule.warmup_ratio && section.has("warmup_steps")) {
    throw section.reject("warmup_ratio", "lr_schedule.warmup_steps is set too; give only one of them");
  }
  if (schedule.min_lr > lr) {
    throw section.reject("min_lr", fmt::format("it must not exceed optimizer.lr, which is {}", lr));
  }
  const int64_t start = schedule.decay_start.value_or(schedule.warmup_steps);
  if (schedule.decay_steps && *schedule.decay_steps <= start) {
    throw section.reject("decay_steps",
                         fmt::format("it counts from the first step, so it must exceed the {} of {}", start,
                                     schedule.decay_start ? "decay_start" : "warm-up"));
  }
  return schedule;
}

}  // namespace

void apply_assignments(Settings& settings, const std::vector<std::string>& assignments) {
  for (const std::string& assignment : assignments) {
    const std::string key = apply_assignment(settings, assignment);
    // The two ways to give a length override each other.
    for (const auto& [one, other] : {std::pair("train.steps", "train.epochs"),
                                     {"lr_schedule.warmup_steps", "lr_schedule.warmup_ratio"}}) {
      if (key == one || key == other) {
        settings.erase(key == one ? other : one);
      }
    }
  }
}

Job job_from(const Settings& given, const std::filesystem::path& file, JobUse use) {
  check_keys(given);
  Settings settings = given;

  const auto section = [&](const char* name) { return Section(settings, name, file); };
  Job job;
  job.hub_model = hub_model_of(section("model"));
  const std::optional<std::string> hub_name = job.hub_model ? section("model").text("from") : std::nullopt;
  if (job.hub_model) {
    settings["model.from"].value = job.hub_model->folder.string();
  }
  job.model = read_model(section("model"), named_tokenizer(section("data")), hub_name);
  job.model_folder = section("model").path("from");
  job.initial_weights = section("model").path("weights");
  read_new_tokens(section("model"), tokenizer_of(section("data"), job), job.model);
  read_lora(section("lora"), job);
  job.train = read_train(section("train"), use);
  if (job.train.is_dpo()) {
    prepare_for_dpo(section("train"), section("model"), section("lora"), job.model);
  }
  job.optimizer = read_optimizer(section("optimizer"), job);
  job.parallel = read_constraints(section("parallel"));
  job.switches = read_switches(settings, file);
  job.output_dir = file.parent_path() / "runs" / file.stem();
  read_keys(section("output"), output_keys(), job);
  if (is_in_bucket(job.output_dir)) {
    throw section("output").reject("dir",
                                   "it must be a local folder; set checkpoint.shared_dir to the bucket, "
                                   "which then gets the metrics too");
  }
  if (use != JobUse::plan) {
    job.data = read_data(settings, file, job);
  }
  job.profile_cache = profile_cache();
  job.lr_schedule = read_schedule(section("lr_schedule"), job.optimizer.lr);
  job.checkpoint = read_checkpoint(section("checkpoint"), job.output_dir);
  keep_given_texts(settings, job);
  return job;
}

}  // namespace braid::config
