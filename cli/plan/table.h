// Reads the CSV tables of `braid calibrate`.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "support/error.h"

namespace braid::cli {

/// One line of a CSV file, by the names in its header. A value that is missing or malformed is bad input.
struct Row {
  std::string origin;  ///< "runs.csv:14"
  std::map<std::string, std::string> cells;

  bool has(const std::string& column) const { return cells.contains(column) && !cells.at(column).empty(); }
  const std::string& text(const std::string& column) const;
  int64_t integer(const std::string& column, int64_t least, int64_t most) const;
  /// Empty if it is not a finite number.
  std::optional<double> number(const std::string& column) const;

  /// "runs.csv:14: tp is 5, but ..."
  Error reject(const std::string& column, const std::string& but) const;
};

/// The header is the first row that names one of `columns` beside other cells, and any title above it is
/// skipped, as are blank rows. Commas, semicolons or tabs separate the cells, whichever the header has. Cells
/// may be quoted, and may then span lines. The columns' names are put in lower case.
std::vector<Row> read_csv(const std::filesystem::path& file, const std::vector<std::string>& columns);

}  // namespace braid::cli
