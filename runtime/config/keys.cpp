#include "runtime/config/keys.h"

#include <algorithm>
#include <set>

#include "support/text.h"

namespace braid {
namespace {

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

}  // namespace

std::string nearest_key(const std::string& key, const std::set<std::string>& known) {
  const std::string table = key.substr(0, key.find('.'));
  const std::string name = last_part(key);
  // The right name in the wrong table is nearer than a wrong name in the right one, and a name that holds
  // the other, as "batch_size" holds "batch", counts as a slip of one letter.
  return std::ranges::min(known, {}, [&](const std::string& candidate) {
    const std::string other = last_part(candidate);
    const bool same_table = candidate.substr(0, candidate.find('.')) == table;
    const bool overlaps = same_table && name != other && candidate != table &&
                          (name.find(other) != std::string::npos || other.find(name) != std::string::npos);
    return 2 * (overlaps ? 1 : edit_distance(name, other)) + (same_table ? 0 : name == other ? 1 : 5);
  });
}

const std::map<std::string, std::vector<std::string>>& job_keys() {
  static const auto keys = [] {
    std::map<std::string, std::vector<std::string>> tables = {
        {"model",
         {"preset", "family", "layers", "hidden", "heads", "kv_heads", "mlp", "vocab", "sequence", "dropout",
          "tie_embeddings", "norm_eps", "rope_theta", "weights"}},
        {"data", {"format", "train", "validation", "dtype", "shuffle", "samples"}},
        {"train",
         {"steps", "epochs", "batch", "seed", "precision", "device", "clip", "eval_every", "eval_samples",
          "loss_scale", "loss_scale_window"}},
        {"optimizer", {"type", "lr", "betas", "eps", "weight_decay", "momentum"}},
        {"lr_schedule", {"type", "warmup_steps", "decay_steps", "min_lr"}},
        {"parallel",
         {"data", "tensor", "pipeline", "zero", "micro_batch", "recompute", "schedule", "stage_blocks",
          "stage_recompute", "replica_batches", "placement", "ranks", "memory_limit"}},
        {"checkpoint",
         {"dir", "every", "keep", "keep_every", "background", "grace", "storage", "replicas", "shared_dir",
          "shared_every"}},
        {"output", {"dir", "trace_step"}},
    };
    tables["switch"] = tables["parallel"];
    tables["switch"].emplace_back("after_step");
    return tables;
  }();
  return keys;
}

void check_keys(const Settings& settings) {
  std::set<std::string> known;
  for (const auto& [table, names] : job_keys()) {
    known.insert(table);
    for (const std::string& name : names) known.insert(fmt::format("{}.{}", table, name));
  }
  for (const auto& [full_key, setting] : settings) {
    std::string key = full_key;
    if (key.starts_with("switch.")) {
      const size_t end = std::min(key.find('.', 7), key.size());
      const auto index = parse_integer(key.substr(7, end - 7));
      if (!index || (*index != 1 && !settings.contains(fmt::format("switch.{}", *index - 1)))) {
        throw bad_input("{}: a switch is one of a list; write [[switch]], with two brackets", setting.origin);
      }
      key.erase(6, end - 6);
    }
    const bool is_table = std::holds_alternative<Setting::Table>(setting.value);
    if (key == "model.from") {
      throw bad_input("{}: {} is not supported yet; give model.preset, or model.family and the model's shape",
                      setting.origin, key);
    }
    if (job_keys().contains(key) && !is_table && setting.text != "[]") {
      throw bad_input("{}: {} is {}, but it must be a table: [{}]", setting.origin, key, setting.text, key);
    }
    if (!known.contains(key)) {
      throw bad_input("{}: unknown {} {}; did you mean {}?", setting.origin, is_table ? "table" : "key", key,
                      nearest_key(key, known));
    }
  }
}

}  // namespace braid
