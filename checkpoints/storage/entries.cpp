#include "checkpoints/storage/entries.h"

#include <fmt/ranges.h>

#include "checkpoints/storage/legacy_runs.h"
#include "support/heartbeat.h"
#include "support/machine.h"
#include "support/object_store.h"
#include "support/privacy.h"
#include "support/text.h"

namespace braid::checkpoints {
namespace {

constexpr std::string_view run_infix = ".run-";

void fill_in(StoredEntry& entry, Manifest manifest) {
  entry.state = StoredEntry::State::intact;
  entry.save = manifest.id;
  entry.time = manifest.time;
  entry.settings = settings_digest(manifest.job);
  entry.output_dir = manifest.job["output.dir"];
  if (manifest.run.id.empty()) {
    derive_legacy_ids(entry, manifest);
  } else {
    entry.run = std::move(manifest.run);
  }
}

// Stored checkpoints and rewind marks depend on this rule, so it does not follow the schema of job keys.
bool is_training_setting(std::string_view key) {
  const auto starts = [&](const char* prefix) { return key.starts_with(prefix); };
  const auto ends = [&](const char* suffix) { return key.ends_with(suffix); };
  constexpr std::array others = {"checkpoint.", "output.", "parallel.", "switch.", "train.eval_"};
  constexpr std::array lengths_and_places = {"train.steps",    "train.epochs", "train.device", "model.from",
                                             "model.weights",  ".train",       ".validation",  ".tokenizer",
                                             ".chat_template", ".cache"};
  return std::ranges::none_of(others, starts) && std::ranges::none_of(lengths_and_places, ends);
}

FileStamp stamp_of_object(const ObjectInfo& object) {
  return {.inode = std::hash<std::string>()(object.version), .bytes = object.bytes};
}

std::optional<StoredEntry> entry_named(const std::string& name) {
  const bool is_ready = name.starts_with(ready_prefix);
  const auto [plain, run] = split_off_run(name.substr(is_ready ? ready_prefix.size() : 0));
  const std::optional<int64_t> step = step_named(plain);
  if (!step) {
    return std::nullopt;
  }
  return StoredEntry{.name = name, .step = *step, .is_ready = is_ready, .run = {run}};
}

}  // namespace

std::string step_name(int64_t step) { return fmt::format("{}{:08}", step_prefix, step); }

std::optional<int64_t> step_named(std::string_view name) {
  const auto step =
      name.starts_with(step_prefix) ? parse_integer(name.substr(step_prefix.size())) : std::nullopt;
  return step >= 0 && step_name(step.value_or(0)) == name ? step : std::nullopt;
}

std::string aside_name(const std::string& name) {
  return fmt::format("{}{}-{}", aside_prefix, name, random_id());
}

std::string name_with_run(const std::string& name, const std::string& branch_id) {
  return fmt::format("{}{}{}", name, run_infix, branch_id);
}

std::pair<std::string, std::string> split_off_run(const std::string& name) {
  const size_t place = name.rfind(run_infix);
  const std::string run = place == std::string::npos ? "" : name.substr(place + run_infix.size());
  if (!is_run_id(run)) {
    return {name, ""};
  }
  return {name.substr(0, place), run};
}

std::string settings_digest(const std::map<std::string, std::string>& job) {
  // A manifest may spell out the model's other keys, or leave them to the family.
  static const std::set<std::string> model_keys{"model.family", "model.layers", "model.hidden",
                                                "model.heads",  "model.vocab",  "model.sequence",
                                                "model.dropout"};
  std::map<std::string, std::string> settings = job;
  std::erase_if(settings, [](const auto& setting) {
    const std::string& key = setting.first;
    if (key.starts_with("model.")) {
      return !model_keys.contains(key);
    }
    return !is_training_setting(key) || key == "train.precision" || key == "data.tokenizer_checksum";
  });
  return short_checksum(fmt::to_string(settings));
}

std::optional<StoredEntry> EntryReader::read(const std::string& name) {
  const std::filesystem::path file = folder_ / name / manifest_name;
  if (!is_in_bucket(folder_)) {
    return entry_named(name) && !is_absent(folder_ / name) ? read(name, stamp_of(file)) : std::nullopt;
  }
  const auto manifest = step_of_entry(name) ? object_store().stat(file) : std::nullopt;
  return manifest ? read(name, stamp_of_object(*manifest)) : std::nullopt;
}

// `stamp` is the manifest's.
std::optional<StoredEntry> EntryReader::read(const std::string& name, const std::optional<FileStamp>& stamp) {
  if (const auto known = known_.find(name); known != known_.end() && known->second.first == stamp) {
    return known->second.second;
  }
  std::optional<StoredEntry> entry = entry_named(name);
  if (!entry) {
    return entry;
  }
  const std::filesystem::path file = folder_ / name / manifest_name;
  try {
    if (stamp || !is_absent(file)) {
      fill_in(*entry, parse_manifest(read_manifest_text(file), file));
    }
  } catch (const BucketError&) {
    throw;
  } catch (const Unreadable&) {
    entry->state = is_private_to_another_user(file) ? StoredEntry::State::private_to_another_user
                                                    : StoredEntry::State::unreadable;
  } catch (const Error&) {
    entry->state = StoredEntry::State::damaged;
  }
  if (stamp && entry->state == StoredEntry::State::intact) {
    known_[name] = {*stamp, *entry};
  }
  mark_progress();
  return entry;
}

std::vector<StoredEntry> EntryReader::read_all() {
  std::map<std::string, std::optional<StoredEntry>> found;
  if (is_in_bucket(folder_)) {
    // One listing gives the versions of all the manifests.
    for (const ObjectInfo& object :
         object_store().list(folder_, {.prefix = std::string(step_prefix), .is_recursive = true})) {
      if (const std::filesystem::path key = object.name; key.filename() == manifest_name) {
        found[key.parent_path()] = read(key.parent_path(), stamp_of_object(object));
      }
    }
  } else {
    for (const std::string& name : names_in(folder_.empty() ? "." : folder_)) {
      found[name] = read(name);
    }
  }
  std::erase_if(known_, [&](const auto& known) { return !found.contains(known.first); });
  std::vector<StoredEntry> entries;
  for (auto& [name, entry] : found) {
    if (entry) {
      entries.push_back(std::move(*entry));
    }
  }
  return entries;
}

}  // namespace braid::checkpoints
