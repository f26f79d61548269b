#include "config/resume_check.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "config/schema/lora_table.h"
#include "config/schema/model_table.h"
#include "config/schema/new_tokens.h"
#include "config/schema/resolved.h"

namespace braid::config {
namespace {

std::string saved_value(const checkpoints::Manifest& manifest, const std::string& key) {
  const auto entry = manifest.job.find(key);
  return entry != manifest.job.end() ? entry->second : "not set";
}

std::string value_or_default(const checkpoints::Manifest& manifest, const std::string& key) {
  constexpr std::string_view table = "model.";
  const bool may_have_default = key.starts_with(table) && !manifest.job.contains(key);
  return (may_have_default ? default_model_setting(manifest.job, key.substr(table.size())) : std::nullopt)
      .value_or(saved_value(manifest, key));
}

// A checkpoint may spell out what the job leaves to a default.
checkpoints::Manifest with_canonical_model_keys(checkpoints::Manifest saved) {
  const auto is_setting = [](const auto& entry) {
    return entry.first.starts_with("model.") && entry.first != "model.from" && entry.first != "model.weights";
  };
  if (describes_imported_model(saved.job)) {
    return saved;
  }
  try {
    auto settings = model_settings(model_from_settings(saved.job, checkpoints::manifest_name));
    std::erase_if(saved.job, is_setting);
    saved.job.merge(settings);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is of a model that this program lacks.
  }
  return saved;
}

bool is_another_model(const checkpoints::Manifest& saved, const checkpoints::Manifest& now) {
  return saved.shapes != now.shapes || fixed_model_keys_differ(with_canonical_model_keys(saved).job, now.job);
}

bool has_adapters(const checkpoints::Manifest& manifest) { return manifest.job.contains("lora.rank"); }

bool is_token_rows(std::string_view parameter) { return parameter.ends_with(".new_rows"); }

checkpoints::Manifest without_adapters(checkpoints::Manifest manifest) {
  std::erase_if(manifest.shapes, [](const auto& entry) {
    return entry.first.ends_with(".lora_A") || entry.first.ends_with(".lora_B") || is_token_rows(entry.first);
  });
  return manifest;
}

// A checkpoint's tables do not grow, and a job that trained only their new rows has kept those apart.
void require_same_tokens(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                         const std::filesystem::path& path) {
  constexpr const char* way_out =
      "export it with `braid checkpoint export`, and name that folder in model.from";
  if (now.job.contains(add_tokens_key) && now.job.at(add_tokens_key) != saved_value(saved, add_tokens_key)) {
    throw bad_input(
        "model.weights names {}, in whose job model.add_tokens was {:.200}, but it is now {:.200}. To add "
        "tokens to a checkpoint, {}.",
        path.string(), saved_value(saved, add_tokens_key), now.job.at(add_tokens_key), way_out);
  }
  for (const auto& [name, shape] : saved.shapes) {
    if (is_token_rows(name) && !now.shapes.contains(name)) {
      throw bad_input(
          "model.weights names {}, which trained the rows of its added tokens in a frozen table, as {}. Give "
          "the job the same model.add_tokens and keep that table frozen, or {}.",
          path.string(), name, way_out);
    }
  }
}

// A resume does not read it, so the job need no longer name it.
bool names_another_adapter(const checkpoints::Manifest& saved, const checkpoints::Manifest& now) {
  return now.job.contains(adapter_checksum_key) &&
         now.job.at(adapter_checksum_key) != saved_value(saved, adapter_checksum_key);
}

// A checkpoint need not have a checksum, and a small corpus has none.
bool checksums_differ(const checkpoints::Manifest& saved, const checkpoints::Manifest& now) {
  return !std::ranges::equal(
      saved.sources, now.sources,
      [](const checkpoints::Manifest::Source& a, const checkpoints::Manifest::Source& b) {
        return a.checksum.empty() || b.checksum.empty() || a.checksum == b.checksum;
      });
}

std::string describe_checksums(const checkpoints::Manifest& manifest) {
  std::vector<std::string> sums;
  for (const checkpoints::Manifest::Source& source : manifest.sources) {
    if (!source.checksum.empty()) {
      sums.push_back(fmt::format("{:.12}", source.checksum));
    }
  }
  return fmt::to_string(fmt::join(sums, " and "));
}

std::string describe_data(const checkpoints::Manifest& manifest) {
  std::vector<std::string> sources;
  sources.reserve(manifest.sources.size());
  for (const checkpoints::Manifest::Source& source : manifest.sources) {
    sources.push_back(fmt::format("{} samples with fingerprint {:.12}", source.samples, source.fingerprint));
  }
  return fmt::to_string(fmt::join(sources, " and "));
}

std::string describe_weights(const checkpoints::Manifest& manifest) {
  double count = 0;
  for (const auto& [name, shape] : manifest.shapes) {
    count += static_cast<double>(element_count(shape));
  }
  return fmt::format("{:.0f} parameters", count);
}

using KeyFilter = bool (*)(std::string_view key);

void add_difference(std::vector<std::string>& lines, const std::string& subject, const std::string& before,
                    const std::string& after) {
  if (before != after) {
    lines.push_back(fmt::format("{} was {}, and is now {}", subject, before, after));
  }
}

std::vector<std::string> key_and_size_differences(const checkpoints::Manifest& saved,
                                                  const checkpoints::Manifest& now, KeyFilter is_compared) {
  const checkpoints::Manifest old = with_canonical_model_keys(saved);
  std::vector<std::string> lines;
  std::map<std::string, std::string> keys = old.job;
  keys.insert(now.job.begin(), now.job.end());
  for (const auto& [key, either] : keys) {
    if (is_compared(key)) {
      add_difference(lines, key, value_or_default(old, key), value_or_default(now, key));
    }
  }
  add_difference(lines, "the model", describe_weights(old), describe_weights(now));
  return lines;
}

std::vector<std::string> differences_in(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                                        KeyFilter is_compared) {
  std::vector<std::string> lines = key_and_size_differences(saved, now, is_compared);
  add_difference(lines, "the content of data.train", describe_data(saved), describe_data(now));
  if (describe_data(saved) == describe_data(now) && checksums_differ(saved, now)) {
    add_difference(lines, "the checksum of data.train", describe_checksums(saved), describe_checksums(now));
  }
  add_difference(lines, "the optimizer's state", fmt::to_string(saved.fields), fmt::to_string(now.fields));
  return lines;
}

std::string listed(const std::vector<std::string>& lines) {
  return fmt::format("\n  {}", fmt::join(lines, "\n  "));
}

}  // namespace

// A manifest has no checksum of small files. So they must be no newer than it, or if they have moved, give as
// many samples.
bool is_read_differently(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                         const data::JobData& data) {
  if (saved.readers >= now.readers || saved.sources.size() != now.sources.size() ||
      checksums_differ(saved, now)) {
    return false;
  }
  const auto shapes_samples = [](std::string_view key) {
    return key == "model.sequence" || key == "data.chat_template" ||
           (key.starts_with("data.") && affects_training(key) && !key.ends_with(".weight"));
  };
  checkpoints::Manifest same_data = saved;
  same_data.sources = now.sources;
  if (!differences_in(same_data, now, shapes_samples).empty()) {
    return false;
  }
  bool differs = false;
  for (size_t index = 0; index < now.sources.size(); ++index) {
    const checkpoints::Manifest::Source& before = saved.sources[index];
    const checkpoints::Manifest::Source& after = now.sources[index];
    if (before.samples == after.samples && before.fingerprint == after.fingerprint) {
      continue;
    }
    const data::SourceSummary& summary = data.summaries[index];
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

std::vector<std::string> differences_between(const checkpoints::Manifest& saved,
                                             const checkpoints::Manifest& now) {
  return differences_in(saved, now, [](std::string_view /*key*/) { return true; });
}

std::vector<std::string> training_differences(const checkpoints::Manifest& saved,
                                              const checkpoints::Manifest& now) {
  return differences_in(saved, now, affects_training);
}

parallel::Progress carry_over(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                              uint64_t seed, const checkpoints::StartOptions& start,
                              const std::filesystem::path& path) {
  const auto samples_of = [](const checkpoints::Manifest::Source& source) {
    return std::tie(source.samples, source.fingerprint);
  };
  const auto changes = [&](ResumeRule rule) { return !changed_keys(saved.job, now.job, rule).empty(); };
  const bool is_other_data = !std::ranges::equal(saved.sources, now.sources, {}, samples_of, samples_of) ||
                             changes(ResumeRule::needs_allow_data);
  std::vector<std::string> unasked;
  for (const auto& [change, is_made] : {std::pair("data", is_other_data || checksums_differ(saved, now)),
                                        {"seed", changes(ResumeRule::needs_allow_seed)},
                                        {"batch", changes(ResumeRule::needs_allow_batch)}}) {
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
  for (const auto& [key, subject] :
       {std::pair(graph_checksum_key, "another graph.json in model.from"),
        {constants_checksum_key, "another constants.safetensors in model.from"}}) {
    if (saved_value(saved, key) != saved_value(now, key)) {
      throw refusal(subject,
                    "To start a new job from its weights, set model.weights to it, and give the job folders "
                    "of its own. " +
                        afresh);
    }
  }
  if (const auto keys = changed_keys(saved.job, now.job, ResumeRule::refused); !keys.empty()) {
    throw refusal(fmt::format("a change of {}", fmt::join(keys, " and ")), afresh);
  }
  if (names_another_adapter(saved, now)) {
    throw refusal("another start than the adapter in lora.from", afresh);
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
  parallel::Progress progress = saved.progress;
  progress.seed = seed;
  if (is_other_data) {
    progress.cursors.assign(now.sources.size(), 0);
  }
  return progress;
}

int64_t saved_length(const checkpoints::Manifest& saved) {
  int64_t samples = 0;
  for (const checkpoints::Manifest::Source& source : saved.sources) {
    samples += source.samples;
  }
  return step_count(training_from_settings(saved.job).train, samples, saved.progress);
}

void require_same_result(const checkpoints::Manifest& saved, const checkpoints::Manifest& now, int64_t steps,
                         const std::filesystem::path& path) {
  const int64_t step = saved.progress.step;
  std::vector<std::string> lines = training_differences(saved, now);
  const bool has_fewer_epochs =
      now.job.contains("train.epochs") && saved_length(saved) == step &&
      training_from_settings(now.job).train.epochs < training_from_settings(saved.job).train.epochs;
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

void require_same_model(const checkpoints::Manifest& saved, const checkpoints::Manifest& now,
                        const std::filesystem::path& path) {
  require_same_tokens(saved, now, path);
  if (is_another_model(without_adapters(saved), without_adapters(now))) {
    const std::vector<std::string> lines = key_and_size_differences(
        saved, now, [](std::string_view key) { return key.starts_with("model.") && key != "model.weights"; });
    throw bad_input("model.weights names {}, which is of another model:{}\n  Give [model] the same shape.",
                    path.string(), listed(lines));
  }
  const auto is_same = [&](const char* key) { return saved_value(saved, key) == saved_value(now, key); };
  if (!has_adapters(saved) ||
      (saved.shapes == now.shapes && is_same("lora.alpha") && is_same("lora.rslora"))) {
    return;
  }
  const std::vector<std::string> lines =
      key_and_size_differences(saved, now, [](std::string_view key) { return key.starts_with("lora."); });
  throw bad_input(
      "model.weights names {}, whose LoRA adapters the job does not have:{}\n  Give the job the same [lora] "
      "table, or merge them with `braid checkpoint export`, and name that folder in model.from.",
      path.string(), listed(lines));
}

}  // namespace braid::config
