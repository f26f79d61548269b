#include "config/schema/schema.h"

#include "config/schema/data_table.h"
#include "config/schema/lora_table.h"
#include "support/text.h"
#include "support/units.h"

namespace braid::config {
namespace {

struct StairsValue : PlainValue {
  static std::optional<std::array<int64_t, 2>> read(const Section& section, const std::string& key) {
    const auto stairs = section.integers<int64_t>(key, 0);
    if (!stairs) {
      return std::nullopt;
    }
    if (stairs->size() != 2) {
      throw section.reject(key, "it must be two numbers, for the ways up and down");
    }
    return std::array{stairs->front(), stairs->back()};
  }
};

// A number of seconds, or a time with its unit.
struct SecondsValue {
  static std::optional<double> read(const Section& section, const std::string& key) {
    return section.has_string(key) ? section.duration(key) : section.number(key, {0, 1e9});
  }
  static std::optional<std::string> text(const std::optional<double>& seconds) {
    return seconds ? std::optional(fmt::format("{}s", *seconds)) : std::nullopt;
  }
};

void read_save_interval(const Section& section, const std::string& key,
                        checkpoints::CheckpointConfig& checkpoint) {
  if (!section.has(key)) {
    return;
  }
  if (!section.has_string(key)) {
    checkpoint.is_automatic = false;
    checkpoint.every = section.required(key, section.integer(key, 0));
    return;
  }
  const std::string text = section.required(key, section.text(key));
  checkpoint.is_automatic = lower_case(text) == "auto";
  if (checkpoint.is_automatic) {
    return;
  }
  checkpoint.every_seconds = parse_duration(text);
  if (!checkpoint.every_seconds) {
    throw section.reject(
        key,
        R"(it must be "auto", a number of steps without quotes, or a time above 0 with its unit, such as "10m")");
  }
}

std::string save_interval_text(const checkpoints::CheckpointConfig& checkpoint) {
  if (checkpoint.is_automatic) {
    return "auto";
  }
  return SecondsValue::text(checkpoint.every_seconds).value_or(fmt::to_string(checkpoint.every));
}

}  // namespace

const JobKeys<TrainConfig>& train_keys() {
  static const JobKeys<TrainConfig> keys = {
      {.name = "steps",
       .value = {&TrainConfig::steps, IntegerValue(1)},
       .help = "The number of optimizer steps",
       .resume = ResumeRule::no_effect},
      {.name = "epochs",
       .value = {&TrainConfig::epochs, NumberValue({1e-9, 1e9})},
       .help = "Passes over the data, rounded up to a whole step",
       .resume = ResumeRule::no_effect},
      {.name = "batch",
       .value = {&TrainConfig::batch, IntegerValue(1, largest_batch)},
       .help = "The global batch size: samples per step, over all ranks",
       .is_required = true,
       .manifest = InManifest::always,
       .resume = ResumeRule::needs_allow_batch},
      {.name = "seed",
       .value = {&TrainConfig::seed, IntegerValue(0, INT64_MAX)},
       .help = "Seeds the weights, data order, dropout, masking and crops",
       .manifest = InManifest::always,
       .resume = ResumeRule::needs_allow_seed},
      {.name = "objective",
       .value = {&TrainConfig::objective,
                 ChoiceValue<TrainingObjective>{{"auto", TrainingObjective::automatic},
                                                {"dpo", TrainingObjective::dpo}}},
       .help = "The loss to minimize"},
      {.name = "dpo_beta",
       .value = {&TrainConfig::dpo_beta, NumberValue({1e-6, 1e6})},
       .help = "How strongly DPO holds the model to its reference",
       .resume = ResumeRule::branches},
      {.name = "eval_every",
       .value = {&TrainConfig::eval_every, IntegerValue(0)},
       .help = "Steps between evaluations",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "eval_samples",
       .value = {&TrainConfig::eval_samples, IntegerValue(1)},
       .help = "Evaluate only the first N samples",
       .default_note = "all",
       .resume = ResumeRule::no_effect},
      {.name = "clip",
       .value = {&TrainConfig::clip, NumberValue(non_negative)},
       .help = "Gradient clipping: the largest global gradient norm",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "precision",
       .value = {&TrainConfig::precision, ChoiceValue<std::optional<Precision>>{{"fp64", Precision::fp64},
                                                                                {"fp32", Precision::fp32},
                                                                                {"bf16", Precision::bf16},
                                                                                {"fp16", Precision::fp16},
                                                                                {"auto", std::nullopt}}},
       .help = "The number format of weights and activations",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "device",
       .value = {&TrainConfig::device, ChoiceValue<DeviceChoice>{{"auto", DeviceChoice::automatic},
                                                                 {"cpu", DeviceChoice::cpu},
                                                                 {"cuda", DeviceChoice::cuda}}},
       .help = "Where to train",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "loss_scale",
       .value = {&TrainConfig::loss_scale, NumberValue({1, largest_loss_scale})},
       .help = "The initial loss scale for fp16",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "loss_scale_window",
       .value = {&TrainConfig::loss_scale_window, IntegerValue(0)},
       .help = "The loss scale doubles after this many steps without overflow",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches}};
  return keys;
}

const JobKeys<OptimizerConfig>& optimizer_keys() {
  static const JobKeys<OptimizerConfig> keys = {
      // A resume also compares the optimizer's state, and refuses a type that keeps other moments.
      {.name = "type",
       .value = {&OptimizerConfig::type, ChoiceValue<OptimizerType>{{"adamw", OptimizerType::adamw},
                                                                    {"adam", OptimizerType::adam},
                                                                    {"sgd", OptimizerType::sgd},
                                                                    {"lamb", OptimizerType::lamb}}},
       .help = "The optimizer",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "lr",
       .value = {&OptimizerConfig::lr, NumberValue(non_negative)},
       .help = "The peak learning rate",
       .default_note = "1e-3; 5e-5 with model.from; 1e-6 for DPO",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "eps",
       .value = {&OptimizerConfig::eps, NumberValue(positive)},
       .help = "Adam's epsilon",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "momentum",
       .value = {&OptimizerConfig::momentum, NumberValue(below_one)},
       .help = "SGD's momentum",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "weight_decay",
       .value = {&OptimizerConfig::weight_decay, NumberValue(non_negative)},
       .help = "The weight decay",
       .default_note = "0.1 for adamw, else 0",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "betas",
       .value = {&OptimizerConfig::betas, NumberPairValue(below_one, "[0.9, 0.95]")},
       .help = "Adam's decay rates",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "nesterov",
       .value = {&OptimizerConfig::nesterov, FlagValue()},
       .help = "Use Nesterov momentum",
       .resume = ResumeRule::branches},
      {.name = "decay",
       .value = {&OptimizerConfig::decays_all, ChoiceValue<bool>{{"matrices", false}, {"all", true}}},
       .help = "What weight decay applies to",
       .resume = ResumeRule::branches},
      {.name = "bias_correction",
       .value = {&OptimizerConfig::bias_correction, FlagValue()},
       .help = "Bias correction in Adam and LAMB",
       .resume = ResumeRule::branches},
      {.name = "trust_bounds",
       .value = {&OptimizerConfig::trust_bounds, NumberPairValue(non_negative, "[0.01, 10]")},
       .help = "The bounds of LAMB's trust ratio",
       .manifest = InManifest::always,
       .is_recorded = [](const OptimizerConfig& optimizer) { return optimizer.type == OptimizerType::lamb; },
       .resume = ResumeRule::branches}};
  return keys;
}

const JobKeys<ScheduleConfig>& lr_schedule_keys() {
  static const JobKeys<ScheduleConfig> keys = {
      {.name = "type",
       .value = {&ScheduleConfig::type, ChoiceValue<ScheduleType>{{"constant", ScheduleType::constant},
                                                                  {"linear", ScheduleType::linear},
                                                                  {"cosine", ScheduleType::cosine}}},
       .help = "The decay after warm-up",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "warmup_steps",
       .value = {&ScheduleConfig::warmup_steps, IntegerValue(0)},
       .help = "The length of the warm-up",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "warmup_ratio",
       .value = {&ScheduleConfig::warmup_ratio, NumberValue({0, 1})},
       .help = "The warm-up as a fraction of the job's steps",
       .resume = ResumeRule::branches},
      {.name = "decay_steps",
       .value = {&ScheduleConfig::decay_steps, IntegerValue(1)},
       .help = "The step that reaches min_lr, counted from the job's start",
       .default_note = "the job's length",
       .resume = ResumeRule::branches},
      {.name = "min_lr",
       .value = {&ScheduleConfig::min_lr, NumberValue(non_negative)},
       .help = "The rate after the decay",
       .manifest = InManifest::always,
       .resume = ResumeRule::branches},
      {.name = "warmup_shape",
       .value = {&ScheduleConfig::warmup_shape,
                 ChoiceValue<WarmupShape>{{"linear", WarmupShape::linear}, {"log", WarmupShape::log}}},
       .help = "The warm-up's curve",
       .resume = ResumeRule::branches},
      {.name = "start_lr",
       .value = {&ScheduleConfig::start_lr, NumberValue(non_negative)},
       .help = "The rate that the warm-up starts from",
       .resume = ResumeRule::branches},
      {.name = "first_lr",
       .value = {&ScheduleConfig::first_lr, NumberValue(non_negative)},
       .help = "Overrides the rate of step 1",
       .resume = ResumeRule::branches},
      {.name = "delay_steps",
       .value = {&ScheduleConfig::delay_steps, IntegerValue(0)},
       .help = "Delays the whole schedule by N steps",
       .resume = ResumeRule::branches},
      {.name = "decay_start",
       .value = {&ScheduleConfig::decay_start, IntegerValue(0)},
       .help = "The step at which the decay starts",
       .default_note = "warmup_steps",
       .resume = ResumeRule::branches},
      {.name = "tail_rate",
       .value = {&ScheduleConfig::tail_rate, NumberValue(non_negative)},
       .help = "Further decay below min_lr",
       .resume = ResumeRule::branches},
      {.name = "beta1",
       .value = {&ScheduleConfig::beta1, NumberPairValue(below_one, "[0.95, 0.85]")},
       .help = "Adam's first beta at the lowest rate and at the peak",
       .resume = ResumeRule::branches},
      {.name = "beta1_tail_rate",
       .value = {&ScheduleConfig::beta1_tail_rate, NumberValue(non_negative)},
       .help = "The growth of that beta after the decay",
       .resume = ResumeRule::branches},
      {.name = "counts",
       .value = {&ScheduleConfig::counts_updates, ChoiceValue<bool>{{"steps", false}, {"updates", true}}},
       .help = "What advances the schedule",
       .resume = ResumeRule::branches},
      {.name = "stairs",
       .value = {&ScheduleConfig::stairs, StairsValue()},
       .help = "The number of stairs in a linear warm-up, and in the decay",
       .resume = ResumeRule::branches}};
  return keys;
}

const JobKeys<CheckpointTable>& checkpoint_keys() {
  static const JobKeys<CheckpointTable> keys = {
      {.name = "dir",
       .value = {&checkpoints::CheckpointConfig::dir, PathValue()},
       .help = "The checkpoint folder",
       .default_note = "checkpoints in the output folder",
       .path = PathKind::per_node,
       .resume = ResumeRule::no_effect},
      {.name = "every",
       .value = {read_save_interval, save_interval_text},
       .help = "The save interval",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "keep",
       .value = {&checkpoints::CheckpointConfig::keep, IntegerValue(1)},
       .help = "Keep the newest N checkpoints, and prune older ones",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "keep_every",
       .value = {&checkpoints::CheckpointConfig::keep_every, IntegerValue(0)},
       .help = "Also save every Nth step, and never prune it",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "keep_best",
       .value = {&checkpoints::CheckpointConfig::keep_best, FlagValue()},
       .help = "Also save and keep the step with the lowest validation loss",
       .resume = ResumeRule::no_effect},
      {.name = "storage",
       .value = {&checkpoints::CheckpointConfig::storage,
                 ChoiceValue<checkpoints::CheckpointStorage>{
                     {"auto", checkpoints::CheckpointStorage::automatic},
                     {"shared", checkpoints::CheckpointStorage::shared},
                     {"node-local", checkpoints::CheckpointStorage::node_local}}},
       .help = "Whether all nodes see the same folder",
       .default_note = "auto; shared with dir",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "replicas",
       .value = {&checkpoints::CheckpointConfig::replicas, IntegerValue(1)},
       .help = "How many nodes keep each shard of node-local storage",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "shared_dir",
       .value = {&checkpoints::CheckpointConfig::shared_dir, PathValue()},
       .help = "A second folder, which all ranks share",
       .path = PathKind::path,
       .resume = ResumeRule::no_effect},
      {.name = "shared_every",
       .value = {&checkpoints::CheckpointConfig::shared_every, IntegerValue(1)},
       .help = "Every Nth save also goes to shared_dir",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "grace",
       .value = {&checkpoints::CheckpointConfig::grace_seconds, SecondsValue()},
       .help = "The preemption grace period",
       .resume = ResumeRule::no_effect},
      {.name = "background",
       .value = {&checkpoints::CheckpointConfig::in_background, FlagValue()},
       .help = "Save asynchronously",
       .manifest = InManifest::always,
       .resume = ResumeRule::no_effect},
      {.name = "enabled",
       .value = {&CheckpointTable::enabled, FlagValue()},
       .help = "Whether to save at all",
       .manifest = InManifest::never,
       .resume = ResumeRule::no_effect}};
  return keys;
}

const JobKeys<Job>& output_keys() {
  static const JobKeys<Job> keys = {
      {.name = "dir",
       .value = {&Job::output_dir, PathValue()},
       .help = "The folder for metrics.jsonl",
       .default_note = "runs/ and the job file's name",
       .path = PathKind::per_node,
       .resume = ResumeRule::no_effect},
      {.name = "trace_step",
       .value = {&Job::trace_step, IntegerValue(1)},
       .help = "A step to trace",
       .resume = ResumeRule::no_effect},
      {.name = "print_every",
       .value = {&Job::print_every, IntegerValue(0)},
       .help = "Steps between the progress lines that are kept",
       .resume = ResumeRule::no_effect},
      {.name = "breakdown",
       .value = {&Job::prints_breakdown, FlagValue()},
       .help = "Print a time breakdown of those steps",
       .resume = ResumeRule::no_effect},
      {.name = "candidates",
       .value = {&Job::prints_candidates, FlagValue()},
       .help = "Print the best plans at each planning decision, and every trial",
       .resume = ResumeRule::no_effect},
  };
  return keys;
}

const JobSchema& job_schema() {
  static const JobSchema schema = [] {
    const models::ModelConfig any_model;
    JobSchema all;
    add_to_schema(all, "data", data_keys(any_model));
    add_to_schema(all, "data", source_keys(any_model));
    add_to_schema(all, "lora", lora_keys());
    add_to_schema(all, "train", train_keys());
    add_to_schema(all, "optimizer", optimizer_keys());
    add_to_schema(all, "lr_schedule", lr_schedule_keys());
    add_to_schema(all, "checkpoint", checkpoint_keys());
    add_to_schema(all, "output", output_keys());
    return all;
  }();
  return schema;
}

const JobKeyInfo* find_job_key(std::string_view key) {
  constexpr std::string_view mix = "data.mix.";
  const size_t after_index = key.starts_with(mix) ? key.find('.', mix.size()) : std::string_view::npos;
  const auto found = job_schema().find(after_index == std::string_view::npos
                                           ? std::string(key)
                                           : fmt::format("data{}", key.substr(after_index)));
  return found != job_schema().end() ? &found->second : nullptr;
}

}  // namespace braid::config
