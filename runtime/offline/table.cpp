#include "runtime/offline/table.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "support/files.h"
#include "support/text.h"

namespace braid {
namespace {

std::vector<std::string> cells_of(const std::string& line, const std::string& origin) {
  std::vector<std::string> cells(1);
  bool is_quoted = false;
  for (const char letter : line) {
    if (letter == '"') {
      is_quoted = !is_quoted;
    } else if (letter == ',' && !is_quoted) {
      cells.emplace_back();
    } else if (letter != '\r') {
      cells.back() += letter;
    }
  }
  if (is_quoted) throw bad_input("{}: a quotation mark is never closed", origin);
  for (std::string& cell : cells) cell = trimmed(cell);
  return cells;
}

}  // namespace

const std::string& Row::text(const std::string& column) const {
  if (!cells.contains(column)) {
    throw bad_input("{}: there is no column named {}; add it, with commas between columns", origin, column);
  }
  if (!has(column)) throw bad_input("{}: {} is empty", origin, column);
  return cells.at(column);
}

std::optional<double> Row::number(const std::string& column) const {
  const std::string& cell = text(column);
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

std::vector<Row> read_csv(const std::filesystem::path& file) {
  std::string text = read_text(file);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw bad_input("{} is UTF-16; save it as UTF-8", file.string());
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  std::vector<std::string> names;
  std::vector<Row> rows;
  int number = 0;
  for (const std::string& line : split_at(text, text.find('\n') != std::string::npos ? "\n" : "\r")) {
    Row row{fmt::format("{}:{}", file.string(), ++number)};
    std::vector<std::string> cells = cells_of(line, row.origin);
    if (std::ranges::all_of(cells, &std::string::empty)) continue;
    if (names.empty()) {
      names = std::move(cells);
      for (std::string& name : names) name = lower_case(name);
      continue;
    }
    if (cells.size() != names.size()) {
      throw bad_input("{}: this line has {}, but the first names {}", row.origin,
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

}  // namespace braid
