// docs/job-file.md against the job schema.
#include <fmt/ranges.h>

#include <set>

#include "config/schema/other_tools.h"
#include "config/schema/schema.h"
#include "config/schema/unknown_keys.h"
#include "config/toml/toml.h"
#include "helpers.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::config {
namespace {

using ManualRow = std::vector<std::string>;

std::string manual_page(const char* name) {
  return read_bytes(std::filesystem::path(BRAID_SOURCE_DIR) / "docs" / name);
}

// Without backticks, or the targets of links.
std::string without_markup(std::string text) {
  std::erase(text, '`');
  for (size_t end = text.find("]("); end != std::string::npos; end = text.find("](")) {
    text.erase(end, text.find(')', end) + 1 - end);
    text.erase(text.rfind('[', end), 1);
  }
  return text;
}

// The rows of the tables under a heading of job-file.md, without their headers.
std::vector<ManualRow> rows_under(const std::string& heading) {
  std::vector<ManualRow> rows;
  bool is_inside = false;
  for (const std::string& line : split_at(manual_page("job-file.md"), "\n")) {
    if (line.starts_with("## ")) {
      is_inside = line == "## " + heading;
    } else if (is_inside && line.starts_with("| ---")) {
      rows.pop_back();
    } else if (is_inside && line.starts_with('|')) {
      rows.push_back(split_at(without_markup(line.substr(1, line.size() - 2)), "|"));
    }
  }
  return rows;
}

// So that 1e-8 equals 1e-08, and "auto" equals auto.
std::string canonical_default(std::string text) {
  std::erase(text, '"');
  return toml_text(parse_setting(text, "the manual").value);
}

TEST(JobFileManual, HasEachKeyOfTheSchemaWithItsDefaultAndHelpAndNoOther) {
  std::map<std::string, ManualRow> documented;
  for (const auto& [table, names] : job_keys()) {
    if (table == "model" || table == "parallel") {
      continue;
    }
    for (const ManualRow& row : rows_under("[" + table + "]")) {
      const std::string key = table + "." + row.at(0);
      EXPECT_TRUE(job_schema().contains(key)) << key << " is only in the manual";
      EXPECT_TRUE(documented.emplace(key, row).second) << key << " has two rows";
    }
  }
  ASSERT_FALSE(documented.empty());
  for (const auto& [key, entry] : job_schema()) {
    ASSERT_TRUE(documented.contains(key))
        << "add " << key << " to docs/job-file.md: | " << entry.default_text << " | " << entry.help << " |";
    const ManualRow& row = documented.at(key);
    EXPECT_EQ(canonical_default(row.at(1)), canonical_default(entry.default_text)) << key;
    EXPECT_FALSE(entry.help.empty()) << key;
    EXPECT_EQ(row.at(2).substr(0, entry.help.size()), entry.help) << key;
  }
}

TEST(JobFileManual, HasEachKeyOfParallelAndNoOther) {
  std::set<std::string> documented;
  for (const ManualRow& row : rows_under("[parallel]")) {
    for (const std::string& name : split_at(row.at(0), ",")) {
      documented.insert(name);
    }
  }
  const std::vector<std::string>& names = job_keys().at("parallel");
  EXPECT_EQ(documented, std::set(names.begin(), names.end()));
}

TEST(JobFileManual, OrThePageOnModelsHasEachKeyOfModelAndSwitch) {
  const std::string pages = manual_page("job-file.md") + manual_page("models.md");
  for (const char* table : {"model", "switch"}) {
    for (const std::string& name : job_keys().at(table)) {
      EXPECT_NE(pages.find("`" + name + "`"), std::string::npos) << table << "." << name;
    }
  }
  const std::vector<ManualRow> rows = rows_under("[model]");
  ASSERT_FALSE(rows.empty());
  for (const ManualRow& row : rows) {
    EXPECT_GT(std::ranges::count(job_keys().at("model"), row.at(0)), 0) << row.at(0);
  }
}

TEST(JobFileManual, HasTheSameNamesInOtherToolsAsTheProgram) {
  std::vector<ManualRow> expected;
  for (const OtherToolsNames& row : names_in_other_tools()) {
    expected.push_back({fmt::to_string(fmt::join(row.hugging_face, ", ")),
                        fmt::to_string(fmt::join(row.megatron, ", ")), row.key, row.hint});
  }
  EXPECT_EQ(rows_under("Names in other tools"), expected);
}

}  // namespace
}  // namespace braid::config
