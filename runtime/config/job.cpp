#include "runtime/config/job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "models/families.h"
#include "models/presets.h"
#include "runtime/config/keys.h"
#include "runtime/config/toml.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/text.h"

namespace braid {
namespace {

constexpr double largest = std::numeric_limits<double>::max();
constexpr Bounds non_negative{0, largest, "of at least 0"};
constexpr Bounds positive{std::numeric_limits<double>::min(), largest, "above 0"};
constexpr Bounds fraction{0, 1, "from 0 to 1"};
constexpr Bounds below_one{0, 1 - 1e-12, "of at least 0 and below 1"};

// The choices are in the order of the enumeration's values.
template <class Enum, class Names>
std::optional<Enum> choice_of(const Section& section, const std::string& key, const Names& names) {
  const std::vector<std::string> choices(names.begin(), names.end());
  const auto choice = section.choice(key, choices);
  if (!choice) return std::nullopt;
  return static_cast<Enum>(std::ranges::find(choices, *choice) - choices.begin());
}

// For keys that ask for something that would not happen. Those that merely tune an unused choice, as betas
// under SGD, are let be, so that one --set can change the choice.
void refuse_unless(bool applies, const Section& section, const std::string& key, const std::string& where) {
  if (!applies && section.has(key)) throw section.reject(key, "it applies only to " + where + "; remove it");
}

// An empty family if the job names no preset.
ModelConfig read_preset(const Section& section) {
  const std::optional<std::string> name = section.text("preset");
  if (!name) return {};
  std::vector<std::string> names;
  for (const auto& [known, model] : presets()) {
    if (plain_name(known) == plain_name(*name)) return model;
    names.push_back(known);
  }
  throw section.reject("preset",
                       fmt::format("there is none of that name; did you mean \"{}\"? The presets are {}",
                                   nearest_name(*name, names), fmt::join(names, ", ")));
}

ModelConfig read_model(const Section& section) {
  constexpr int64_t widest = 1 << 24;  // Keeps every product of sizes within 64 bits.
  ModelConfig model = read_preset(section);
  const bool has_preset = !model.family.empty();
  const auto require = [&](const std::string& key, auto& field, const auto& value) {
    if (value || !has_preset) field = section.required(key, value);
  };
  require("family", model.family, section.choice("family", family_names()));
  require("layers", model.layers, section.integer("layers", 1, 1024));
  require("hidden", model.hidden, section.integer("hidden", 1, 1 << 17));
  require("heads", model.heads, section.integer("heads", 1, widest));
  require("vocab", model.vocab, section.integer("vocab", 1, widest));
  require("sequence", model.sequence, section.integer("sequence", 1, 1 << 21));
  if (section.has("mlp")) model.mlp = section.integer("mlp", 1, widest);
  model.tie_embeddings = section.flag("tie_embeddings");
  model.kv_heads = section.integer("kv_heads", 1).value_or(model.kv_heads > 0 ? model.kv_heads : model.heads);
  model.dropout = section.number("dropout", below_one).value_or(model.dropout);
  model.norm_eps = section.number("norm_eps", positive).value_or(model.norm_eps);
  model.rope_theta = section.number("rope_theta", positive).value_or(model.rope_theta);
  refuse_unless(model.family == "llama", section, "rope_theta", "the llama family");
  if (model.hidden % model.heads != 0) {
    throw section.reject("heads", fmt::format("it must divide model.hidden, which is {}", model.hidden));
  }
  if (model.heads % model.kv_heads != 0) {
    throw section.reject("kv_heads", fmt::format("it must divide model.heads, which is {}", model.heads));
  }
  return model;
}

DataConfig read_data(const Section& section) {
  DataConfig data{
      .format = section.required("format", choice_of<DataFormat>(section, "format", data_format_names)),
      .dtype = section.choice("dtype", {"uint8", "uint16", "uint32", "int32", "int64"}),
      .shuffle = section.flag("shuffle").value_or(true),
      .samples = section.integer("samples", 1)};
  const bool has_files = data.format != DataFormat::synthetic;
  if (has_files) data.train = section.required("train", section.path("train"));
  if (has_files && section.has_string("validation")) {
    data.validation_file = section.path("validation");
  } else {
    data.validation_fraction = section.number("validation", below_one).value_or(0);
  }
  refuse_unless(data.format != DataFormat::text, section, "dtype", "format = \"tokens\"");
  return data;
}

TrainConfig read_train(const Section& section, JobUse use) {
  TrainConfig train{.steps = section.integer("steps", 1),
                    .epochs = section.number("epochs", {1e-9, 1e9, "above 0 and at most 1e9"}),
                    .batch = section.required("batch", section.integer("batch", 1, 1 << 24)),
                    .seed = static_cast<uint64_t>(section.integer("seed", 0, INT64_MAX).value_or(0)),
                    .eval_every = section.integer("eval_every", 0).value_or(0),
                    .eval_samples = section.integer("eval_samples", 1)};
  if (train.steps && train.epochs) {
    throw section.reject("epochs", "train.steps is set too; give only one of them");
  }
  if (!train.epochs && use == JobUse::train) section.required("steps", train.steps);
  train.clip = section.number("clip", non_negative).value_or(train.clip);
  const std::vector<std::string> precisions = {"fp64", "fp32", "bf16", "fp16", "auto"};
  if (section.choice("precision", precisions) != "auto") {
    train.precision = choice_of<Precision>(section, "precision", precisions);
  }
  train.device = choice_of<DeviceChoice>(section, "device", device_names).value_or(train.device);
  train.loss_scale =
      section.number("loss_scale", {1, largest_loss_scale, "from 1 to 1e18"}).value_or(train.loss_scale);
  train.loss_scale_window = section.integer("loss_scale_window", 1).value_or(train.loss_scale_window);
  return train;
}

OptimizerConfig read_optimizer(const Section& section) {
  OptimizerConfig optimizer;
  optimizer.type = choice_of<OptimizerType>(section, "type", optimizer_names).value_or(optimizer.type);
  optimizer.lr = section.number("lr", non_negative).value_or(optimizer.lr);
  optimizer.eps = section.number("eps", positive).value_or(optimizer.eps);
  optimizer.momentum = section.number("momentum", below_one).value_or(0);
  optimizer.weight_decay =
      section.number("weight_decay", non_negative).value_or(optimizer.type == OptimizerType::adamw ? 0.1 : 0);
  if (const auto betas = section.numbers("betas", below_one)) {
    if (betas->size() != 2) throw section.reject("betas", "it must be two numbers, such as [0.9, 0.95]");
    optimizer.betas = {betas->front(), betas->back()};
  }
  refuse_unless(optimizer.type == OptimizerType::sgd, section, "momentum", "type = \"sgd\"");
  return optimizer;
}

ScheduleConfig read_schedule(const Section& section, double lr) {
  const ScheduleConfig schedule{
      .type = choice_of<ScheduleType>(section, "type", lr_schedule_names).value_or(ScheduleType::constant),
      .warmup_steps = section.integer("warmup_steps", 0).value_or(0),
      .decay_steps = section.integer("decay_steps", 1),
      .min_lr = section.number("min_lr", non_negative).value_or(0)};
  if (schedule.min_lr > lr) {
    throw section.reject("min_lr", fmt::format("it must not exceed optimizer.lr, which is {}", lr));
  }
  if (schedule.decay_steps && *schedule.decay_steps <= schedule.warmup_steps) {
    throw section.reject("decay_steps",
                         fmt::format("it counts from the first step, so it must exceed the {} of warm-up",
                                     schedule.warmup_steps));
  }
  return schedule;
}

template <class Number>
std::optional<std::vector<Number>> whole_numbers(const Section& section, const std::string& key, int least) {
  const auto numbers = section.numbers(
      key, {static_cast<double>(least), 1 << 24, least > 0 ? "of at least 1" : "of at least 0"});
  if (!numbers) return std::nullopt;
  std::vector<Number> whole(numbers->begin(), numbers->end());
  if (!std::ranges::equal(whole, *numbers)) throw section.reject(key, "it must be whole numbers");
  return whole;
}

std::optional<std::vector<Range>> read_ranks(const Section& section) {
  if (!section.has("ranks")) return std::nullopt;
  auto runs = parse_ranks(section.has_string("ranks") ? section.text("ranks").value_or("") : "");
  if (!runs) throw section.reject("ranks", R"(it must name ranks, each once, in quotes, such as "4-7,0-3")");
  return runs;
}

Pins read_pins(const Section& section) {
  const auto small = [&](const std::string& key, int least, int most) -> std::optional<int> {
    const auto value = section.integer(key, least, most);
    return value ? std::optional(static_cast<int>(*value)) : std::nullopt;
  };
  Pins pins{.data = small("data", 1, rank_limit),
            .tensor = small("tensor", 1, rank_limit),
            .pipeline = small("pipeline", 1, rank_limit),
            .zero = small("zero", 0, 3),
            .micro_batch = section.integer("micro_batch", 1),
            .recompute = section.number("recompute", fraction),
            .stage_blocks = whole_numbers<int>(section, "stage_blocks", 1),
            .stage_recompute = whole_numbers<int>(section, "stage_recompute", 0),
            .replica_batches = whole_numbers<int64_t>(section, "replica_batches", 0),
            .packing = choice_of<Packing>(section, "placement", packing_names),
            .rank_order = read_ranks(section),
            .memory_limit = section.bytes("memory_limit")};
  section.choice("schedule", {schedule_name});
  for (const std::string& key : job_keys().at("parallel")) {
    if (section.has(key)) pins.subjects[key] = section.subject(key);
  }
  return pins;
}

std::vector<Switch> read_switches(const Settings& settings, const std::filesystem::path& file) {
  std::vector<Switch> switches;
  while (true) {
    const Section section(settings, fmt::format("switch.{}", switches.size() + 1), file);
    if (!section.exists()) return switches;
    const int64_t after_step = section.required("after_step", section.integer("after_step", 1));
    if (!switches.empty() && after_step <= switches.back().after_step) {
      throw section.reject("after_step", fmt::format("it must come after the previous switch's {}",
                                                     switches.back().after_step));
    }
    switches.push_back({after_step, read_pins(section)});
  }
}

std::optional<CheckpointConfig> read_checkpoint(const Section& section,
                                                const std::filesystem::path& output_dir) {
  if (!section.exists()) return std::nullopt;
  CheckpointConfig checkpoint{.dir = section.path("dir").value_or(output_dir / "checkpoints")};
  if (section.has_string("every")) {
    checkpoint.every_seconds = section.duration("every");
  } else {
    checkpoint.every = section.integer("every", 0).value_or(checkpoint.every);
  }
  checkpoint.keep = section.integer("keep", 1).value_or(checkpoint.keep);
  checkpoint.keep_every = section.integer("keep_every", 0).value_or(checkpoint.keep_every);
  checkpoint.is_node_local = section.choice("storage", {"shared", "node-local"}) == "node-local";
  checkpoint.replicas = static_cast<int>(section.integer("replicas", 1).value_or(checkpoint.replicas));
  checkpoint.shared_dir = section.path("shared_dir");
  checkpoint.shared_every = section.integer("shared_every", 1).value_or(checkpoint.shared_every);
  checkpoint.grace_seconds =
      section.has_string("grace")
          ? section.duration("grace")
          : section.number("grace", {0, 1e9, R"(of seconds, or a time such as "30s")"});
  checkpoint.in_background = section.flag("background").value_or(checkpoint.in_background);
  refuse_unless(checkpoint.shared_dir.has_value(), section, "shared_every",
                "a job with checkpoint.shared_dir");
  return checkpoint;
}

std::optional<std::filesystem::path> profile_cache() {
  if (const auto chosen = environment_variable("BRAID_PROFILE_CACHE")) {
    return chosen == "off" ? std::nullopt : std::optional<std::filesystem::path>(*chosen);
  }
  if (const auto cache = environment_variable("XDG_CACHE_HOME")) return *cache + "/braid/profiles";
  if (const auto home = environment_variable("HOME")) return *home + "/.cache/braid/profiles";
  return std::nullopt;
}

}  // namespace

Job read_job(const std::filesystem::path& file, const std::vector<std::string>& assignments, JobUse use) {
  return parse_job(read_text(file), file, assignments, use);
}

Job parse_job(const std::string& text, const std::filesystem::path& file,
              const std::vector<std::string>& assignments, JobUse use) {
  Settings settings = parse_toml(text, file);
  for (const std::string& assignment : assignments) {
    const std::string key = apply_assignment(settings, assignment);
    // The two ways to give a length override each other.
    if (key == "train.steps") settings.erase("train.epochs");
    if (key == "train.epochs") settings.erase("train.steps");
  }
  check_keys(settings);

  const auto section = [&](const char* name) { return Section(settings, name, file); };
  Job job{.model = read_model(section("model")),
          .initial_weights = section("model").path("weights"),
          .data = use == JobUse::train ? read_data(section("data")) : DataConfig(),
          .train = read_train(section("train"), use),
          .optimizer = read_optimizer(section("optimizer")),
          .parallel = read_pins(section("parallel")),
          .switches = read_switches(settings, file),
          .output_dir = section("output").path("dir").value_or(file.parent_path() / "runs" / file.stem())};
  job.trace_step = section("output").integer("trace_step", 1);
  job.profile_cache = profile_cache();
  job.lr_schedule = read_schedule(section("lr_schedule"), job.optimizer.lr);
  job.checkpoint = read_checkpoint(section("checkpoint"), job.output_dir);
  for (const auto& [key, setting] : settings) {
    const bool is_path = key.ends_with(".dir") || key == "data.train" ||
                         (key == "data.validation" && job.data.validation_file);
    const bool is_optional_path = key == "model.weights" || key == "checkpoint.shared_dir";
    if (!is_path && key != "output") job.settings[key] = is_optional_path ? "a path" : setting.text;
  }
  return job;
}

}  // namespace braid
