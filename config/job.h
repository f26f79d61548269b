// A job file, read and checked. docs/job-file.md explains each key.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "config/settings.h"
#include "data/corpus/config.h"
#include "models/config.h"
#include "models/hugging_face/hub/hub.h"
#include "planner/search/constraints.h"
#include "support/generation.h"
#include "support/precision.h"

namespace braid {

/// One corpus.
struct SourceConfig {
  CorpusConfig corpus;
  Paths train;
  Paths validation;
  double validation_fraction = 0;
  std::optional<int64_t> samples;  ///< Train on only so many.
  std::optional<double> weight;    ///< Its share of a mix's samples.
  std::string custom_format;       ///< The name of one that a user's program has added, and its keys.
  Options options;
};

struct DataConfig {
  std::vector<SourceConfig> sources = std::vector<SourceConfig>(1);
  bool shuffle = true;
  std::optional<std::filesystem::path> tokenizer;  ///< Without one, text is bytes.
  std::optional<int64_t> end_token;
  std::optional<int64_t> mask_token;
  double mask_rate = 0.15;
  double span_length = 3;
  bool augment = true;
  std::filesystem::path cache;
};

enum class DeviceChoice { automatic, cpu, cuda };

/// Keeps the scale finite in fp32, even if no gradient ever overflows.
inline constexpr double largest_loss_scale = 1e18;

struct TrainConfig {
  std::optional<int64_t> steps;  ///< Exactly one of these two is set.
  std::optional<double> epochs;
  int64_t batch = 1;
  uint64_t seed = 0;
  std::optional<Precision> precision;  ///< Empty for "auto".
  double clip = 1;                     ///< Zero turns clipping off.
  int64_t eval_every = 0;              ///< Zero evaluates only at the end.
  std::optional<int64_t> eval_samples;
  DeviceChoice device = DeviceChoice::automatic;
  double loss_scale = 65536;         ///< Where fp16's scale starts.
  int64_t loss_scale_window = 1000;  ///< It doubles after so many steps without an overflow. Zero fixes it.
};

enum class OptimizerType { adamw, adam, sgd, lamb };

struct OptimizerConfig {
  OptimizerType type = OptimizerType::adamw;
  double lr = 1e-3;
  std::array<double, 2> betas = {0.9, 0.95};
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  bool decays_all = false;  ///< Biases and norms too, and not only matrices.
  bool bias_correction = true;
  std::array<double, 2> trust_bounds = {0.01, 10};
};

enum class ScheduleType { constant, linear, cosine };
enum class WarmupShape { linear, log };

struct ScheduleConfig {
  ScheduleType type = ScheduleType::constant;
  int64_t warmup_steps = 0;
  std::optional<int64_t> decay_steps;  ///< The job's length, if empty.
  double min_lr = 0;

  WarmupShape warmup_shape = WarmupShape::linear;
  double start_lr = 0;
  std::optional<double> first_lr;
  int64_t delay_steps = 0;
  std::optional<int64_t> decay_start;  ///< The end of the warm-up, if empty.
  std::array<int64_t, 2> stairs{};     ///< On the way up, and down. Zero is smooth.
  double tail_rate = 0;
  std::optional<std::array<double, 2>> beta1;  ///< At the lowest rate, and at the peak.
  double beta1_tail_rate = 0;
  bool counts_updates = false;  ///< It waits for the steps that fp16 skips.
};

struct Switch {
  int64_t after_step = 0;
  PlanConstraints constraints;
};

enum class CheckpointStorage { automatic, shared, node_local };

struct CheckpointConfig {
  std::filesystem::path dir;
  int64_t every = 0;  ///< In steps. With none of these three, there is a save only at the end.
  std::optional<double> every_seconds;
  bool is_automatic = false;  ///< The time between saves follows from the time that they take.
  int64_t keep = 3;
  int64_t keep_every = 0;  ///< In steps.
  bool keep_best = true;
  CheckpointStorage storage = CheckpointStorage::shared;
  int replicas = 2;
  std::optional<std::filesystem::path> shared_dir;
  int64_t shared_every = 10;  ///< In saves.
  std::optional<double> grace_seconds;
  bool in_background = true;

  /// A GPU also needs one to leave a step quickly.
  bool wants_snapshot(bool on_gpu) const {
    return in_background &&
           (every > 0 || every_seconds || is_automatic || keep_every > 0 || (on_gpu && grace_seconds));
  }
};

/// What the command line and the launcher say of where training starts. These are for one run, and so are not
/// in the file.
struct StartOptions {
  std::optional<int64_t> step;
  bool restarts = false;
  std::optional<std::string> run;            ///< Which one to resume.
  std::vector<std::string> allowed_changes;  ///< Some of "data", "seed" and "batch".
  Generation generation;
  bool is_elastic = false;
  FileLists data_files;

  bool allows(const char* change) const { return std::ranges::count(allowed_changes, change) > 0; }
};

/// What is known of a run only once its ranks have met.
struct StartupInfo {
  int ranks = 1;
  int first_ranks = 1;                 ///< Those that the job had when it first started.
  bool may_change = false;             ///< The job has run before, or its nodes may come and go.
  std::optional<int64_t> saved_batch;  ///< That of the checkpoint that it resumes.
};

struct Job {
  ModelConfig model;
  std::optional<std::filesystem::path> model_folder;  ///< A Hugging Face folder.
  std::optional<HubModel> hub_model;                  ///< If that folder is a download.
  std::optional<std::filesystem::path> initial_weights;
  DataConfig data;
  TrainConfig train;
  OptimizerConfig optimizer;
  ScheduleConfig lr_schedule;
  PlanConstraints parallel;
  std::vector<Switch> switches;  ///< In order of their steps.
  std::optional<CheckpointConfig> checkpoint;
  StartOptions start;
  std::filesystem::path output_dir;
  std::optional<int64_t> trace_step;
  int64_t print_every = 0;  ///< In steps. Zero goes by the clock.
  bool prints_breakdown = false;
  std::optional<std::filesystem::path>
      profile_cache;                            ///< A folder. The environment chooses it, not the file.
  std::map<std::string, std::string> settings;  ///< As given, but for paths: what all ranks must have alike.

  std::vector<std::string> notes;  ///< What its reader has to tell the user.
  std::vector<std::string> warnings;
  /// Set by a reader whose batch sizes depend on the ranks. Until `fit_to`, they are those of one rank.
  std::function<void(Job&, const StartupInfo&)> fitting;

  void fit_to(const StartupInfo& startup_info) {
    if (fitting) {
      std::exchange(fitting, nullptr)(*this, startup_info);
    }
  }
};

/// How the job file spells each enumeration's values.

inline constexpr std::array device_names = {"auto", "cpu", "cuda"};
inline constexpr std::array optimizer_names = {"adamw", "adam", "sgd", "lamb"};
inline constexpr std::array warmup_shape_names = {"linear", "log"};
inline constexpr std::array lr_schedule_names = {"constant", "linear", "cosine"};
inline constexpr std::array storage_names = {"auto", "shared", "node-local"};

/// To be planned for, a job needs neither data nor a length.
enum class JobUse { train, plan };

/// Those of `--set`.
void apply_assignments(Settings& settings, const std::vector<std::string>& assignments);
/// A `model.from` that is a name on the Hub has its config and tokenizer downloaded.
Job job_from(const Settings& given, const std::filesystem::path& file, JobUse use = JobUse::train);
/// The [lr_schedule] table alone, for a peak rate of `lr`.
ScheduleConfig read_schedule(const Section& section, double lr);

}  // namespace braid
