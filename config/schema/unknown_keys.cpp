#include "config/schema/unknown_keys.h"

#include <algorithm>
#include <set>

#include "config/schema/data_table.h"
#include "config/schema/model_table.h"
#include "config/schema/other_tools.h"
#include "config/schema/schema.h"
#include "parallel/plan/plan_fields.h"
#include "support/text.h"

namespace braid::config {
namespace {

std::string table_of(const std::string& key) { return key.substr(0, key.rfind('.')); }
std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

bool is_empty_list(const Setting& setting) {
  const auto* list = std::get_if<std::vector<double>>(&setting.value);
  return list != nullptr && list->empty();
}

std::string suggest_nearest(const std::string& key, const std::set<std::string>& known) {
  return fmt::format("did you mean {}?", nearest_key(key, known));
}

std::string suggest_key(const std::string& key, const std::set<std::string>& known) {
  const OtherToolsNames* row = find_in_other_tools(last_part(key));
  if (row == nullptr) {
    return suggest_nearest(key, known);
  }
  if (row->key.empty()) {
    return "remove it. " + row->hint;
  }
  // [[switch]] has the keys of [parallel], and [[data.mix]] most of those of [data].
  const std::string table = table_of(key);
  const std::string in_same_table = fmt::format("{}.{}", table, last_part(row->key));
  const bool stays = (table == "switch" || table == "data.mix") && known.contains(in_same_table);
  return fmt::format("did you mean {}?{}{}", stays ? in_same_table : row->key, row->hint.empty() ? "" : " ",
                     row->hint);
}

}  // namespace

std::string nearest_key(const std::string& key, const std::set<std::string>& known) {
  const std::string table = table_of(key);
  const std::string name = last_part(key);
  // The right name in the wrong table is nearer than a wrong name in the right one, and a name that
  // contains the other, as "batch_size" contains "batch", counts as one edit. A needless plural is nearest.
  return std::ranges::min(known, {}, [&](const std::string& candidate) {
    const std::string other = last_part(candidate);
    const bool same_table = table_of(candidate) == table;
    const bool overlaps = same_table && name != other && candidate != table &&
                          (name.find(other) != std::string::npos || other.find(name) != std::string::npos);
    const int64_t edits = edit_distance(name, other);
    if (same_table && name == other + "s") {
      return std::pair(int64_t{0}, edits);
    }
    return std::pair(2 * (overlaps ? 1 : edits) + (same_table ? 0 : name == other ? 1 : 5), edits);
  });
}

const std::map<std::string, std::vector<std::string>>& job_keys() {
  static const auto keys = [] {
    std::map<std::string, std::vector<std::string>> tables = {
        {"model", model_keys()},
        {"data", source_key_names()},
        {"data.mix", source_key_names()},
    };
    tables["data"].emplace_back("mix");
    for (const parallel::PlanField& field : parallel::plan_fields()) {
      tables["parallel"].emplace_back(field.name);
    }
    for (const auto& [key, entry] : job_schema()) {
      std::vector<std::string>& names = tables[table_of(key)];
      if (std::ranges::count(names, last_part(key)) == 0) {
        names.push_back(last_part(key));
      }
    }
    tables["switch"] = tables["parallel"];
    tables["switch"].emplace_back("after_step");
    return tables;
  }();
  return keys;
}

void check_keys(const Settings& settings) {
  std::set<std::string> tables;
  std::set<std::string> known;
  for (const auto& [table, names] : job_keys()) {
    tables.insert(table);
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
    if (job_keys().contains(key) && !setting.is_table() && !is_empty_list(setting)) {
      throw bad_input("{}: {} is {}, but it must be a table: [{}]", setting.origin, key, setting.text, key);
    }
    if (!known.contains(key)) {
      throw bad_input("{}: unknown {} {}; {}", setting.origin, setting.is_table() ? "table" : "key", key,
                      setting.is_table() ? suggest_nearest(key, tables) : suggest_key(key, known));
    }
  }
}

}  // namespace braid::config
