#include "cli/plan/table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "support/encoding.h"
#include "support/files.h"
#include "support/text.h"

namespace braid::cli {
namespace {

struct CsvRecord {
  int line = 1;
  std::vector<std::string> cells = {""};
  bool is_cut_short = false;  // Within quotation marks.
};

std::vector<CsvRecord> records_of(const std::string& text, char separator) {
  std::vector<CsvRecord> records(1);
  bool is_quoted = false;
  int line = 1;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    std::string& cell = records.back().cells.back();
    line += letter == '\n' ? 1 : 0;
    if (letter == '"' && is_quoted && text[at + 1] == '"') {
      cell += text[++at];
    } else if (letter == '"' && (is_quoted || cell.find_last_not_of(' ') == std::string::npos)) {
      is_quoted = !is_quoted;
    } else if (letter == separator && !is_quoted) {
      records.back().cells.emplace_back();
    } else if (letter == '\n' && !is_quoted) {
      records.push_back({line});
    } else {
      cell += letter == '\n' ? ' ' : letter;
    }
  }
  records.back().is_cut_short = is_quoted;
  for (CsvRecord& record : records) {
    for (std::string& cell : record.cells) {
      cell = trimmed(cell);
    }
  }
  std::erase_if(records, [](const CsvRecord& record) {
    return std::ranges::all_of(record.cells, &std::string::empty);
  });
  return records;
}

// From the header on.
std::vector<CsvRecord> table_in(const std::filesystem::path& file, const std::vector<std::string>& columns) {
  const std::string text = read_text_file(file);
  const auto is_header = [&](const CsvRecord& record) {
    return record.cells.size() > 1 && std::ranges::any_of(record.cells, [&](const std::string& cell) {
             return std::ranges::count(columns, lower_case(cell)) > 0;
           });
  };
  for (const char separator : {',', ';', '\t'}) {
    std::vector<CsvRecord> records = records_of(text, separator);
    records.erase(records.begin(), std::ranges::find_if(records, is_header));
    if (!records.empty()) {
      return records;
    }
  }
  throw bad_input("{} has no line of column names, such as {}, with commas, semicolons or tabs between them",
                  file.string(), fmt::join(columns, ", "));
}

}  // namespace

const std::string& Row::text(const std::string& column) const {
  if (!cells.contains(column)) {
    throw bad_input("{}: there is no column named {}; add it", origin, column);
  }
  if (!has(column)) {
    throw bad_input("{}: {} is empty", origin, column);
  }
  return cells.at(column);
}

std::optional<double> Row::number(const std::string& column) const {
  const std::string& cell = text(column);
  // 1,024 means one thing in English and another in German.
  if (cell.find(',') != std::string::npos && cell.find_first_not_of("0123456789,.") == std::string::npos) {
    throw reject(column,
                 "a comma in a number is ambiguous; write a decimal point, and no separator of thousands");
  }
  double value = 0;
  const auto [end, error] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
  return error == std::errc() && end == cell.data() + cell.size() && std::isfinite(value)
             ? std::optional(value)
             : std::nullopt;
}

int64_t Row::integer(const std::string& column, int64_t least, int64_t most) const {
  const std::optional<double> value = number(column);
  if (!value || *value != std::floor(*value) || *value < static_cast<double>(least) ||
      *value > static_cast<double>(most)) {
    throw reject(column, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return static_cast<int64_t>(*value);
}

Error Row::reject(const std::string& column, const std::string& but) const {
  return bad_input("{}: {} is {}, but {}", origin, column, text(column), but);
}

std::vector<Row> read_csv(const std::filesystem::path& file, const std::vector<std::string>& columns) {
  std::vector<std::string> names;
  std::vector<Row> rows;
  for (auto& [line, cells, is_cut_short] : table_in(file, columns)) {
    Row row{fmt::format("{}:{}", file.string(), line)};
    if (is_cut_short) {
      throw bad_input("{}: a quotation mark is never closed", row.origin);
    }
    if (names.empty()) {
      names = std::move(cells);
      for (std::string& name : names) {
        name = lower_case(name);
      }
      continue;
    }
    if (cells.size() != names.size()) {
      throw bad_input("{}: this line has {}, but the header names {}", row.origin,
                      counted(std::ssize(cells), "cell"), counted(std::ssize(names), "column"));
    }
    for (size_t column = 0; column < cells.size(); ++column) {
      if (!row.cells.emplace(names[column], cells[column]).second && !names[column].empty()) {
        throw bad_input("{} has two columns named {}", file.string(), names[column]);
      }
    }
    rows.push_back(std::move(row));
  }
  return rows;
}

}  // namespace braid::cli
