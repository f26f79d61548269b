#include "config/job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "config/data_table.h"
#include "config/keys.h"
#include "config/model_table.h"
#include "config/toml.h"
#include "support/files.h"
#include "support/machine.h"
#include "support/text.h"
#include "support/units.h"

namespace braid {
namespace {

std::optional<std::array<double, 2>> read_pair(const Section& section, const std::string& key,
                                               const Bounds& bounds, const char* example) {
  const auto values = section.numbers(key, bounds);
  if (!values) {
    return std::nullopt;
  }
  if (values->size() != 2) {
    throw section.reject(key, fmt::format("it must be two numbers, such as {}", example));
  }
  return std::array{values->front(), values->back()};
}

TrainConfig read_train(const Section& section, JobUse use) {
  TrainConfig train{.steps = section.integer("steps", 1),
                    .epochs = section.number("epochs", {1e-9, 1e9}),
                    .batch = section.required("batch", section.integer("batch", 1, 1 << 24)),
                    .seed = static_cast<uint64_t>(section.integer("seed", 0, INT64_MAX).value_or(0)),
                    .eval_every = section.integer("eval_every", 0).value_or(0),
                    .eval_samples = section.integer("eval_samples", 1)};
  if (train.steps && train.epochs) {
    throw section.reject("epochs", "train.steps is set too; give only one of them");
  }
  if (!train.epochs && use == JobUse::train) {
    section.required("steps", train.steps);
  }
  train.clip = section.number("clip", non_negative).value_or(train.clip);
  const std::vector<std::string> precisions = {"fp64", "fp32", "bf16", "fp16", "auto"};
  if (section.choice("precision", precisions) != "auto") {
    train.precision = section.choice_of<Precision>("precision", precisions);
  }
  train.device = section.choice_of<DeviceChoice>("device", device_names).value_or(train.device);
  train.loss_scale = section.number("loss_scale", {1, largest_loss_scale}).value_or(train.loss_scale);
  train.loss_scale_window = section.integer("loss_scale_window", 0).value_or(train.loss_scale_window);
  return train;
}

OptimizerConfig read_optimizer(const Section& section, bool is_pretrained) {
  OptimizerConfig optimizer;
  optimizer.type = section.choice_of<OptimizerType>("type", optimizer_names).value_or(optimizer.type);
  optimizer.lr = section.number("lr", non_negative).value_or(default_lr(is_pretrained));
  optimizer.eps = section.number("eps", positive).value_or(optimizer.eps);
  optimizer.momentum = section.number("momentum", below_one).value_or(0);
  optimizer.weight_decay =
      section.number("weight_decay", non_negative).value_or(optimizer.type == OptimizerType::adamw ? 0.1 : 0);
  optimizer.betas = read_pair(section, "betas", below_one, "[0.9, 0.95]").value_or(optimizer.betas);
  optimizer.nesterov = section.flag("nesterov").value_or(false);
  optimizer.decays_all = section.choice("decay", {"matrices", "all"}) == "all";
  optimizer.bias_correction = section.flag("bias_correction").value_or(true);
  optimizer.trust_bounds =
      read_pair(section, "trust_bounds", non_negative, "[0.01, 10]").value_or(optimizer.trust_bounds);
  if (optimizer.trust_bounds[0] > optimizer.trust_bounds[1]) {
    throw section.reject("trust_bounds", "the lower bound comes first");
  }
  section.refuse_unless(optimizer.type == OptimizerType::sgd, "momentum", "type = \"sgd\"");
  section.refuse_unless(optimizer.momentum > 0 || !optimizer.nesterov, "nesterov", "SGD with momentum");
  return optimizer;
}

std::optional<CheckpointConfig> read_checkpoint(const Section& section,
                                                const std::filesystem::path& output_dir) {
  CheckpointConfig checkpoint{.dir = section.path("dir").value_or(output_dir / "checkpoints")};
  if (!section.has_string("every")) {
    checkpoint.every = section.integer("every", 0).value_or(checkpoint.every);
    checkpoint.is_automatic = !section.has("every");
  } else if (const std::string every = section.text("every").value_or(""); lower_case(every) == "auto") {
    checkpoint.is_automatic = true;
  } else if (checkpoint.every_seconds = parse_duration(every); !checkpoint.every_seconds) {
    throw section.reject(
        "every",
        R"(it must be "auto", a number of steps without quotes, or a time above 0 with its unit, such as "10m")");
  }
  checkpoint.keep = section.integer("keep", 1).value_or(checkpoint.keep);
  checkpoint.keep_every = section.integer("keep_every", 0).value_or(checkpoint.keep_every);
  checkpoint.keep_best = section.flag("keep_best").value_or(checkpoint.keep_best);
  // If a folder that the user has chosen is not shared, a mount is probably missing.
  checkpoint.storage =
      section.choice_of<CheckpointStorage>("storage", storage_names)
          .value_or(section.has("dir") ? CheckpointStorage::shared : CheckpointStorage::automatic);
  checkpoint.replicas = static_cast<int>(section.integer("replicas", 1).value_or(checkpoint.replicas));
  checkpoint.shared_dir = section.path("shared_dir");
  checkpoint.shared_every = section.integer("shared_every", 1).value_or(checkpoint.shared_every);
  checkpoint.grace_seconds =
      section.has_string("grace") ? section.duration("grace") : section.number("grace", {0, 1e9});
  checkpoint.in_background = section.flag("background").value_or(checkpoint.in_background);
  section.refuse_unless(checkpoint.shared_dir.has_value(), "shared_every",
                        "a job with checkpoint.shared_dir");
  return section.flag("enabled") != false ? std::optional(checkpoint) : std::nullopt;
}

std::optional<std::filesystem::path> profile_cache() {
  if (const auto chosen = environment_variable("BRAID_PROFILE_CACHE")) {
    return chosen == "off" ? std::nullopt : std::optional<std::filesystem::path>(*chosen);
  }
  return user_cache("profiles");
}

// A folder of that name comes first.
std::optional<HubModel> hub_model_of(const Section& section) {
  const auto folder = section.path("from");
  const std::string name = section.text("from").value_or("");
  if (!folder || !is_absent(*folder) || !is_hub_name(name)) {
    return std::nullopt;
  }
  try {
    return fetch_hub_model(name);
  } catch (const Error& error) {
    if (error.status() != ExitStatus::bad_input) {
      throw;
    }
    throw section.reject("from", fmt::format("{} is not a folder, and {}", folder->string(), error.what()));
  }
}

// Nodes may keep their files in different places.
bool is_path(const std::string& key, const Setting& setting, const Job& job) {
  const std::string name = key.substr(key.rfind('.') + 1);
  const auto is_declared = [&](const Options& options) {
    const auto found = options.values.find(name);
    return found != options.values.end() && std::holds_alternative<std::filesystem::path>(found->second);
  };
  if (key.starts_with("model.")) {
    return name == "from" || name == "weights" || is_declared(job.model.options);
  }
  if (!key.starts_with("data.")) {
    return key == "checkpoint.shared_dir";
  }
  if (name == "validation") {
    return !std::holds_alternative<double>(setting.value) && setting.text != "0";
  }
  return name == "train" || name == "tokenizer" || name == "chat_template" ||
         std::ranges::any_of(job.data.sources, is_declared, &SourceConfig::options);
}

}  // namespace

ScheduleConfig read_schedule(const Section& section, double lr) {
  ScheduleConfig schedule{
      .type = section.choice_of<ScheduleType>("type", lr_schedule_names).value_or(ScheduleType::constant),
      .warmup_steps = section.integer("warmup_steps", 0).value_or(0),
      .decay_steps = section.integer("decay_steps", 1),
      .min_lr = section.number("min_lr", non_negative).value_or(0),
      .warmup_shape =
          section.choice_of<WarmupShape>("warmup_shape", warmup_shape_names).value_or(WarmupShape::linear),
      .start_lr = section.number("start_lr", non_negative).value_or(0),
      .first_lr = section.number("first_lr", non_negative),
      .delay_steps = section.integer("delay_steps", 0).value_or(0),
      .decay_start = section.integer("decay_start", 0),
      .tail_rate = section.number("tail_rate", non_negative).value_or(0),
      .beta1 = read_pair(section, "beta1", below_one, "[0.95, 0.85]"),
      .beta1_tail_rate = section.number("beta1_tail_rate", non_negative).value_or(0),
      .counts_updates = section.choice("counts", {"steps", "updates"}) == "updates"};
  if (const auto stairs = section.whole_numbers<int64_t>("stairs", 0)) {
    if (stairs->size() != 2) {
      throw section.reject("stairs", "it must be two numbers, for the ways up and down");
    }
    schedule.stairs = {stairs->front(), stairs->back()};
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

void apply_assignments(Settings& settings, const std::vector<std::string>& assignments) {
  for (const std::string& assignment : assignments) {
    const std::string key = apply_assignment(settings, assignment);
    // The two ways to give a length override each other.
    if (key == "train.steps") {
      settings.erase("train.epochs");
    }
    if (key == "train.epochs") {
      settings.erase("train.steps");
    }
  }
}

Job job_from(const Settings& given, const std::filesystem::path& file, JobUse use) {
  check_keys(given);
  Settings settings = given;

  const auto section = [&](const char* name) { return Section(settings, name, file); };
  Job job;
  job.hub_model = hub_model_of(section("model"));
  if (job.hub_model) {
    settings["model.from"].value = job.hub_model->folder.string();
  }
  job.model = read_model(section("model"),
                         section("data").has("tokenizer") ? tokenizer_of(settings, file) : std::nullopt);
  job.model_folder = section("model").path("from");
  job.initial_weights = section("model").path("weights");
  job.train = read_train(section("train"), use);
  job.optimizer = read_optimizer(section("optimizer"), job.model_folder.has_value());
  job.parallel = read_constraints(section("parallel"));
  job.switches = read_switches(settings, file);
  job.output_dir = section("output").path("dir").value_or(file.parent_path() / "runs" / file.stem());
  if (use == JobUse::train) {
    job.data = read_data(settings, file, job);
  }
  job.trace_step = section("output").integer("trace_step", 1);
  job.print_every = section("output").integer("print_every", 0).value_or(0);
  job.prints_breakdown = section("output").flag("breakdown").value_or(false);
  job.profile_cache = profile_cache();
  job.lr_schedule = read_schedule(section("lr_schedule"), job.optimizer.lr);
  job.checkpoint = read_checkpoint(section("checkpoint"), job.output_dir);
  for (const auto& [key, setting] : settings) {
    if (key.ends_with(".dir") || key == "output" || key == "data.cache") {
      continue;
    }
    job.settings[key] = is_path(key, setting, job) ? "a path" : setting.text;
  }
  if (job.model_folder) {
    job.settings["the model in model.from"] = fmt::to_string(model_settings(job.model));
  }
  return job;
}

}  // namespace braid
