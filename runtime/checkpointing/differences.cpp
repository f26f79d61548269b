#include "runtime/checkpointing/differences.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "runtime/config/model_table.h"
#include "runtime/config/resolved.h"
#include "runtime/optimizer.h"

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
  for (const auto& [name, shape] : manifest.shapes) count += static_cast<double>(element_count(shape));
  return fmt::format("{:.0f} parameters", count);
}

std::string listed(const std::vector<std::string>& lines) {
  return fmt::format("\n  {}", fmt::join(lines, "\n  "));
}

}  // namespace

Manifest describe_job(const Job& job, const ModelSpec& spec, const JobData& data) {
  Manifest manifest{.precision = std::string(name_of(spec.precision)),
                    .job = resolved_settings(job, spec.precision),

                    .fields = field_names(job.optimizer)};
  for (const Mix::Source& source : data.train.sources) {
    const std::string name =
        data.train.sources.size() > 1 ? fmt::format("mix.{}", manifest.sources.size() + 1) : "train";
    manifest.sources.push_back({name, source.data->size(), source.data->fingerprint()});
  }
  if (data.tokenizer_fingerprint) manifest.job["data.tokenizer_checksum"] = *data.tokenizer_fingerprint;
  for (const ParameterSpec& parameter : spec.parameters) manifest.shapes[parameter.name] = parameter.shape;
  return manifest;
}

std::vector<std::string> differences_between(const Manifest& saved, const Manifest& now) {
  const Manifest old = respelt(saved);
  std::vector<std::string> lines;
  const auto compare = [&](const std::string& subject, const std::string& before, const std::string& after) {
    if (before != after) lines.push_back(fmt::format("{} was {}, and is now {}", subject, before, after));
  };
  std::map<std::string, std::string> keys = old.job;
  keys.insert(now.job.begin(), now.job.end());
  for (const auto& [key, either] : keys) compare(key, saved_value(old, key), saved_value(now, key));
  compare("the model", describe_weights(old), describe_weights(now));
  compare("the content of data.train", describe_data(old), describe_data(now));
  compare("the optimizer's state", fmt::to_string(old.fields), fmt::to_string(now.fields));
  return lines;
}

Progress carry_over(const Manifest& saved, const Manifest& now, const Job& job,
                    const std::filesystem::path& path) {
  const bool is_other_data =
      saved.sources != now.sources || differ(saved, now, {"data.shuffle", "model.sequence"});
  std::vector<std::string> unasked;
  for (const auto& [change, is_made] : {std::pair("data", is_other_data),
                                        {"seed", differ(saved, now, {"train.seed"})},
                                        {"batch", differ(saved, now, {"train.batch"})}}) {
    if (is_made && std::ranges::count(job.start.allowed_changes, change) == 0) unasked.emplace_back(change);
  }
  const char* afresh = "To train from step 0, add --restart, which sets the old checkpoints aside";
  const auto refusal = [&](const std::string& subject, const std::string& ways) {
    return bad_input("the checkpoint {} belongs to another job, with {}:{}\n  Undo the change to resume. {}.",
                     path.string(), subject, listed(differences_between(saved, now)), ways);
  };
  if (is_another_model(saved, now)) throw refusal("another model", afresh);
  if (saved.fields != now.fields) {
    throw refusal(
        "another optimizer",
        "To start a new job from its weights, set model.weights to it, and give the job folders of its own");
  }
  if (!unasked.empty()) {
    throw refusal(
        fmt::format("a change of {}", fmt::join(unasked, " and ")),
        fmt::format("To go on with the change, add --allow-change {}. {}", fmt::join(unasked, ","), afresh));
  }
  Progress progress = saved.progress;
  progress.seed = job.train.seed;
  if (is_other_data) progress.cursors.assign(now.sources.size(), 0);
  return progress;
}

void require_same_model(const Manifest& saved, const Manifest& now, const std::filesystem::path& path) {
  if (!is_another_model(saved, now)) return;
  std::vector<std::string> lines = differences_between(saved, now);
  std::erase_if(lines, [](const std::string& line) {
    return line.starts_with("model.weights") ||
           !(line.starts_with("model.") || line.starts_with("the model"));
  });
  throw bad_input("model.weights names {}, which is of another model:{}\n  Give [model] the same shape.",
                  path.string(), listed(lines));
}

}  // namespace braid
