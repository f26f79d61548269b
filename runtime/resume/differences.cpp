#include "runtime/resume/differences.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "config/model_table.h"
#include "config/resolved.h"
#include "config/toml.h"
#include "runtime/optimizer/lr_schedule.h"
#include "runtime/optimizer/optimizer.h"
#include "support/first_error.h"
#include "support/text.h"

namespace braid {
namespace {

std::string saved_value(const Manifest& manifest, const std::string& key) {
  const auto entry = manifest.job.find(key);
  return entry != manifest.job.end() ? entry->second : "not set";
}

bool differ(const Manifest& saved, const Manifest& now, std::initializer_list<const char*> keys) {
  return std::ranges::any_of(
      keys, [&](const char* key) { return saved_value(saved, key) != saved_value(now, key); });
}

// A checkpoint may spell out what the job leaves to a default.
Manifest respelt(Manifest saved) {
  const auto is_setting = [](const auto& entry) {
    return entry.first.starts_with("model.") && entry.first != "model.from" && entry.first != "model.weights";
  };
  try {
    auto settings = model_settings(model_from_settings(saved.job, manifest_name));
    std::erase_if(saved.job, is_setting);
    saved.job.merge(settings);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is of a model that this program lacks.
  }
  return saved;
}

// The other keys of [model] either show in the shapes, or leave the weights' meaning alone.
bool is_another_model(const Manifest& saved, const Manifest& now) {
  return saved.shapes != now.shapes ||
         differ(respelt(saved), now,
                {"model.family", "model.heads", "model.norm_eps", "model.rope_theta", "model.rope_factor",
                 "model.rope_original_positions", "model.rope_low_turns", "model.rope_high_turns",
                 "model.window", "model.activation", "model.post_norm", "model.max_distance",
                 "model.scale_output"});
}

// A checkpoint need not have a checksum, and a small corpus has none.
bool checksums_differ(const Manifest& saved, const Manifest& now) {
  return !std::ranges::equal(saved.sources, now.sources,
                             [](const Manifest::Source& a, const Manifest::Source& b) {
                               return a.checksum.empty() || b.checksum.empty() || a.checksum == b.checksum;
                             });
}

std::string describe_checksums(const Manifest& manifest) {
  std::vector<std::string> sums;
  for (const Manifest::Source& source : manifest.sources) {
    if (!source.checksum.empty()) {
      sums.push_back(fmt::format("{:.12}", source.checksum));
    }
  }
  return fmt::to_string(fmt::join(sums, " and "));
}

std::string describe_data(const Manifest& manifest) {
  std::vector<std::string> sources;
  sources.reserve(manifest.sources.size());
  for (const Manifest::Source& source : manifest.sources) {
    sources.push_back(fmt::format("{} samples with fingerprint {:.12}", source.samples, source.fingerprint));
  }
  return fmt::to_string(fmt::join(sources, " and "));
}

std::string describe_weights(const Manifest& manifest) {
  double count = 0;
  for (const auto& [name, shape] : manifest.shapes) {
    count += static_cast<double>(element_count(shape));
  }
  return fmt::format("{:.0f} parameters", count);
}

double saved_number(const Manifest& manifest, const std::string& key) {
  return std::strtod(saved_value(manifest, key).c_str(), nullptr);
}

std::vector<std::string> differences_in(const Manifest& saved, const Manifest& now,
                                        bool (*is_compared)(std::string_view key)) {
  const Manifest old = respelt(saved);
  std::vector<std::string> lines;
  const auto compare = [&](const std::string& subject, const std::string& before, const std::string& after) {
    if (before != after) {
      lines.push_back(fmt::format("{} was {}, and is now {}", subject, before, after));
    }
  };
  std::map<std::string, std::string> keys = old.job;
  keys.insert(now.job.begin(), now.job.end());
  for (const auto& [key, either] : keys) {
    if (is_compared(key)) {
      compare(key, saved_value(old, key), saved_value(now, key));
    }
  }
  compare("the model", describe_weights(old), describe_weights(now));
  compare("the content of data.train", describe_data(old), describe_data(now));
  if (describe_data(old) == describe_data(now) && checksums_differ(old, now)) {
    compare("the checksum of data.train", describe_checksums(old), describe_checksums(now));
  }
  compare("the optimizer's state", fmt::to_string(old.fields), fmt::to_string(now.fields));
  return lines;
}

std::string listed(const std::vector<std::string>& lines) {
  return fmt::format("\n  {}", fmt::join(lines, "\n  "));
}

}  // namespace

Manifest describe_job(const Job& job, const ModelSpec& spec, const JobData& data) {
  Manifest manifest{.data_files = data.file_lists,
                    .readers = readers_version,
                    .precision = std::string(name_of(spec.precision)),
                    .job = resolved_settings(job, spec.precision),
                    .fields = field_names(job.optimizer)};
  for (const Mix::Source& source : data.train.sources) {
    const std::string name =
        data.train.sources.size() > 1 ? fmt::format("mix.{}", manifest.sources.size() + 1) : "train";
    manifest.sources.push_back({name, source.data->size(), source.data->fingerprint(),
                                data.summaries.at(manifest.sources.size()).checksum});
  }
  if (data.tokenizer) {
    manifest.job["data.tokenizer_checksum"] = data.tokenizer->fingerprint();
  }
  for (const ParameterSpec& parameter : spec.parameters) {
    manifest.shapes[parameter.name] = parameter.shape;
  }
  return manifest;
}

// A manifest has no checksum of small files. So they must be no newer than it, or if they have moved, give as
// many samples.
bool is_read_differently(const Manifest& saved, const Manifest& now, const JobData& data) {
  if (saved.readers >= now.readers || saved.sources.size() != now.sources.size() ||
      checksums_differ(saved, now)) {
    return false;
  }
  const auto shapes_samples = [](std::string_view key) {
    return key == "model.sequence" || key == "data.chat_template" ||
           (key.starts_with("data.") && is_training_setting(key) && !key.ends_with(".weight"));
  };
  Manifest same_data = saved;
  same_data.sources = now.sources;
  if (!differences_in(same_data, now, shapes_samples).empty()) {
    return false;
  }
  bool differs = false;
  for (size_t index = 0; index < now.sources.size(); ++index) {
    const Manifest::Source& before = saved.sources[index];
    const Manifest::Source& after = now.sources[index];
    if (before.samples == after.samples && before.fingerprint == after.fingerprint) {
      continue;
    }
    const SourceSummary& summary = data.summaries[index];
    const std::string key = before.name == "train" ? "data.train" : fmt::format("data.{}.train", before.name);
    const bool has_moved = saved_value(saved, key) != saved_value(now, key);
    if (!summary.depends_on_readers ||
        (has_moved ? before.samples != after.samples : summary.modified > saved.time)) {
      return false;
    }
    differs = true;
  }
  return differs;
}

std::vector<std::string> differences_between(const Manifest& saved, const Manifest& now) {
  return differences_in(saved, now, [](std::string_view /*key*/) { return true; });
}

std::vector<std::string> training_differences(const Manifest& saved, const Manifest& now) {
  return differences_in(saved, now, is_training_setting);
}

Progress carry_over(const Manifest& saved, const Manifest& now, uint64_t seed, const StartOptions& start,
                    const std::filesystem::path& path) {
  const auto samples_of = [](const Manifest::Source& source) {
    return std::tie(source.samples, source.fingerprint);
  };
  const bool is_other_data = !std::ranges::equal(saved.sources, now.sources, {}, samples_of, samples_of) ||
                             differ(saved, now, {"data.shuffle", "model.sequence"});
  std::vector<std::string> unasked;
  for (const auto& [change, is_made] : {std::pair("data", is_other_data || checksums_differ(saved, now)),
                                        {"seed", differ(saved, now, {"train.seed"})},
                                        {"batch", differ(saved, now, {"train.batch"})}}) {
    if (is_made && !start.allows(change)) {
      unasked.emplace_back(change);
    }
  }
  std::string afresh = "To train from step 0, add --restart, which sets the old checkpoints aside";
  const auto refusal = [&](const std::string& subject, const std::string& ways) {
    return bad_input("the checkpoint {} belongs to another job, with {}:{}\n  Undo the change to resume. {}.",
                     path.string(), subject, listed(differences_between(saved, now)), ways);
  };
  if (is_another_model(saved, now)) {
    throw refusal("another model", afresh);
  }
  if (saved.fields != now.fields) {
    throw refusal(
        "another optimizer",
        "To start a new job from its weights, set model.weights to it, and give the job folders of its own");
  }
  if (!unasked.empty() && unasked.front() == "data" && saved.readers < now.readers) {
    afresh += ". This release also reads some data differently than the one that saved it; see the changelog";
  }
  if (!unasked.empty()) {
    throw refusal(
        fmt::format("a change of {}", fmt::join(unasked, " and ")),
        fmt::format("To go on with the change, add --allow-change {}. {}", fmt::join(unasked, ","), afresh));
  }
  Progress progress = saved.progress;
  progress.seed = seed;
  if (is_other_data) {
    progress.cursors.assign(now.sources.size(), 0);
  }
  return progress;
}

int64_t saved_length(const Manifest& saved) {
  TrainConfig train{
      .steps = parse_integer(saved_value(saved, "train.steps")),
      .epochs = saved_number(saved, "train.epochs"),
      .batch = std::max<int64_t>(1, parse_integer(saved_value(saved, "train.batch")).value_or(1))};
  int64_t samples = 0;
  for (const Manifest::Source& source : saved.sources) {
    samples += source.samples;
  }
  return step_count(train, samples, saved.progress);
}

std::optional<std::string> learning_rate_jump(const Manifest& saved, const Job& job, int64_t steps) {
  constexpr double least_jump = 0.01;  // Of the peak.
  Job old{.optimizer = {.lr = saved_number(saved, "optimizer.lr")}, .lr_schedule = job.lr_schedule};
  FirstError().attempt([&] {
    Settings settings;
    for (const auto& [key, value] : saved.job) {
      if (key.starts_with("lr_schedule.")) {
        apply_assignment(settings, fmt::format("{}={}", key, value));
      }
    }
    old.lr_schedule = read_schedule(Section(settings, "lr_schedule", manifest_name), old.optimizer.lr);
  });
  const double before =
      next_hyperparameters(old.optimizer, old.lr_schedule, saved.progress, saved_length(saved)).lr;
  const double after = next_hyperparameters(job.optimizer, job.lr_schedule, saved.progress, steps).lr;
  if (job.optimizer.lr == 0 || std::abs(after - before) <= least_jump * job.optimizer.lr) {
    return std::nullopt;
  }
  return fmt::format("the learning rate jumps from {:.3g} to {:.3g}, which is {:.0f}% of its peak", before,
                     after, 100 * after / job.optimizer.lr);
}

void require_same_result(const Manifest& saved, const Manifest& now, int64_t steps,
                         const std::filesystem::path& path) {
  const int64_t step = saved.progress.step;
  std::vector<std::string> lines = training_differences(saved, now);
  const bool has_fewer_epochs = now.job.contains("train.epochs") && saved_length(saved) == step &&
                                saved_number(now, "train.epochs") < saved_number(saved, "train.epochs");
  if (steps < step || has_fewer_epochs) {
    const char* key = has_fewer_epochs ? "train.epochs" : "train.steps";
    lines.push_back(
        fmt::format("{} was {}, and is now {}", key, saved_value(saved, key), saved_value(now, key)));
  }
  if (lines.empty()) {
    return;
  }
  throw bad_input(
      "the run in {} has already reached step {}, but with other settings:{}\n"
      "  To train with these, {}. To go on from step {}, raise train.steps or train.epochs.",
      path.parent_path().string(), step, listed(lines), ways_to_start_afresh, step);
}

void require_same_model(const Manifest& saved, const Manifest& now, const std::filesystem::path& path) {
  if (!is_another_model(saved, now)) {
    return;
  }
  std::vector<std::string> lines = differences_between(saved, now);
  std::erase_if(lines, [](const std::string& line) {
    return line.starts_with("model.weights") ||
           !(line.starts_with("model.") || line.starts_with("the model"));
  });
  throw bad_input("model.weights names {}, which is of another model:{}\n  Give [model] the same shape.",
                  path.string(), listed(lines));
}

}  // namespace braid
