// A job file, read and checked. docs/job-file.md explains each key.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoints/checkpoint_config.h"
#include "config/schema/parallel_table.h"
#include "config/schema/training_config.h"
#include "config/toml/settings.h"
#include "data/datasets/data_config.h"
#include "models/config.h"
#include "models/hugging_face/hub/hub.h"

namespace braid::config {

/// What is known of a run only after the rendezvous.
struct StartupInfo {
  int ranks = 1;
  int first_ranks = 1;                 ///< The number of ranks at the job's first start.
  bool may_change = false;             ///< The job has run before, or its nodes may come and go.
  std::optional<int64_t> saved_batch;  ///< The global batch of the checkpoint that it resumes.
};

struct Job {
  models::ModelConfig model;
  std::optional<std::filesystem::path> model_folder;  ///< A Hugging Face folder.
  std::optional<models::HubModel> hub_model;          ///< If that folder is a download.
  std::optional<std::filesystem::path> initial_weights;
  std::optional<std::filesystem::path> adapter_folder;  ///< A PEFT adapter to start from.
  std::string adapter_checksum;                         ///< Of its weights.
  std::string adapter_base;                             ///< The model that it names, if any.
  data::DataConfig data;
  SettingTexts data_as_given;  ///< The keys of [data] that manifests record in the job's own spelling.
  TrainConfig train;
  OptimizerConfig optimizer;
  ScheduleConfig lr_schedule;
  parallel::PlanConstraints parallel;
  std::vector<Switch> switches;  ///< In order of their steps.
  std::optional<checkpoints::CheckpointConfig> checkpoint;
  std::filesystem::path output_dir;
  std::optional<int64_t> trace_step;
  int64_t print_every = 0;  ///< In steps. Zero goes by the clock.
  bool prints_breakdown = false;
  bool prints_candidates = false;
  /// A folder. The environment chooses it, not the file.
  std::optional<std::filesystem::path> profile_cache;
  std::map<std::string, std::string> settings;  ///< As given, but for paths: what all ranks must have alike.
};

/// For planning alone, a job needs neither data nor a length. To survey its data, it needs no length.
enum class JobUse { train, plan, survey };

/// Applies each `--set KEY=VALUE`, in order.
void apply_assignments(Settings& settings, const std::vector<std::string>& assignments);
/// A `model.from` that is a name on the Hub has its config and tokenizer downloaded.
Job job_from(const Settings& given, const std::filesystem::path& file, JobUse use = JobUse::train);

}  // namespace braid::config
