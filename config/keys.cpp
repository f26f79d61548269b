#include "config/keys.h"

#include <algorithm>
#include <set>

#include "config/data_table.h"
#include "config/model_table.h"
#include "support/text.h"

namespace braid {
namespace {

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

}  // namespace

std::string nearest_key(const std::string& key, const std::set<std::string>& known) {
  const std::string table = key.substr(0, key.rfind('.'));
  const std::string name = last_part(key);
  // The right name in the wrong table is nearer than a wrong name in the right one, and a name that holds
  // the other, as "batch_size" holds "batch", counts as a slip of one letter.
  return std::ranges::min(known, {}, [&](const std::string& candidate) {
    const std::string other = last_part(candidate);
    const bool same_table = candidate.substr(0, candidate.rfind('.')) == table;
    const bool overlaps = same_table && name != other && candidate != table &&
                          (name.find(other) != std::string::npos || other.find(name) != std::string::npos);
    const int64_t slips = edit_distance(name, other);
    return std::pair(2 * (overlaps ? 1 : slips) + (same_table ? 0 : name == other ? 1 : 5), slips);
  });
}

const std::map<std::string, std::vector<std::string>>& job_keys() {
  static const auto keys = [] {
    std::map<std::string, std::vector<std::string>> tables = {
        {"model", model_keys()},
        {"data", source_keys()},
        {"data.mix", source_keys()},
        {"train",
         {"steps", "epochs", "batch", "seed", "precision", "device", "clip", "eval_every", "eval_samples",
          "loss_scale", "loss_scale_window"}},
        {"optimizer",
         {"type", "lr", "betas", "eps", "weight_decay", "decay", "momentum", "nesterov", "bias_correction",
          "trust_bounds"}},
        {"lr_schedule",
         {"type", "warmup_steps", "decay_steps", "min_lr", "warmup_shape", "start_lr", "first_lr",
          "delay_steps", "decay_start", "stairs", "tail_rate", "beta1", "beta1_tail_rate", "counts"}},
        {"parallel",
         {"data", "tensor", "pipeline", "zero", "micro_batch", "recompute", "schedule", "stage_blocks",
          "stage_recompute", "replica_batches", "placement", "ranks", "offload", "virtual_stages",
          "zero_group", "sequence_parallel", "selective_recompute", "memory_limit"}},
        {"checkpoint",
         {"enabled", "dir", "every", "keep", "keep_every", "keep_best", "background", "grace", "storage",
          "replicas", "shared_dir", "shared_every"}},
        {"output", {"dir", "trace_step", "print_every", "breakdown"}},
    };
    for (const std::string& key : shared_data_keys()) {
      tables["data"].push_back(key);
    }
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
    for (const std::string& name : names) {
      known.insert(fmt::format("{}.{}", table, name));
    }
  }
  for (const auto& [full_key, setting] : settings) {
    std::string key = full_key;
    for (const auto& [list, item] :
         {std::pair<std::string, const char*>("switch", "a switch"), {"data.mix", "a corpus"}}) {
      if (!key.starts_with(list + ".")) {
        continue;
      }
      const size_t end = std::min(key.find('.', list.size() + 1), key.size());
      const auto index = parse_integer(key.substr(list.size() + 1, end - list.size() - 1));
      if (!index || (*index != 1 && !settings.contains(fmt::format("{}.{}", list, *index - 1)))) {
        throw bad_input("{}: {} is one of a list; write [[{}]], with two brackets", setting.origin, item,
                        list);
      }
      key.erase(list.size(), end - list.size());
    }
    const bool is_table = std::holds_alternative<Setting::Table>(setting.value);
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
