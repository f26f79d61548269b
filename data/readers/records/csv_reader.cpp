#include <arrow/csv/parser.h>

#include <algorithm>

#include "data/corpus/text_stream.h"
#include "data/readers/records/arrow_support.h"
#include "data/readers/records/reader.h"
#include "support/text.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

constexpr int max_title_rows = 20;

struct CsvRow {
  std::vector<std::string> cells;
  size_t bytes = 0;
  int64_t line = 0;
  bool has_stray_quote = false;

  int64_t filled_cells() const {
    return std::ranges::count_if(cells, [](const std::string& cell) { return !trimmed(cell).empty(); });
  }
};

std::string in_csv_quotes(std::string_view cell) {
  std::string text = "\"";
  for (const char byte : cell) {
    text.append(byte == '"' ? 2 : 1, byte);
  }
  return text + '"';
}

// Without cells if `text` does not hold all of it.
CsvRow first_row_in(std::string_view text, char separator, const fs::path& path) {
  arrow::csv::ParseOptions options;
  options.delimiter = separator;
  options.newlines_in_values = true;
  arrow::csv::BlockParser parser(arrow_pool(), options, /*num_cols=*/-1, /*first_row=*/-1,
                                 /*max_num_rows=*/1);
  uint32_t bytes = 0;
  const arrow::Status status = parser.Parse(text, &bytes);
  if (status.IsInvalid()) {
    return {};
  }
  require_ok(status, path.string());
  CsvRow row{.bytes = bytes};
  if (parser.num_rows() == 0) {
    return row;
  }
  std::string rewritten;
  const auto add = [&](const uint8_t* data, uint32_t size, bool is_quoted) {
    const std::string& cell = row.cells.emplace_back(reinterpret_cast<const char*>(data), size);
    if (row.cells.size() > 1) {
      rewritten += separator;
    }
    rewritten += is_quoted ? in_csv_quotes(cell) : cell;
    return arrow::Status::OK();
  };
  require_ok(parser.VisitLastRow(add), path.string());
  // The parser lets text follow a closing quotation mark.
  row.has_stray_quote = !text.starts_with(rewritten);
  return row;
}

// Arrow's own reader would take a quotation mark that is never closed for the end of the file, and has no
// line numbers. So this gives its parser a row at a time.
class CsvReader final : public RecordReader {
 public:
  CsvReader(const fs::path& path, const MainColumns& columns, char usual_separator)
      : stream_(path), separator_(usual_separator) {
    find_header(columns);
  }

  std::optional<RecordBlock> next() override {
    std::vector<CsvRow> rows;
    for (size_t bytes = 0; bytes < block_bytes;) {
      CsvRow row = peek(separator_);
      if (row.cells.empty()) {
        break;
      }
      skip(row);
      // Spreadsheets write empty rows, and files that are joined repeat their header.
      if (row.cells == header_ || (header_.size() > 1 && row.filled_cells() == 0)) {
        continue;
      }
      require_sound(row);
      bytes += row.bytes + row.cells.size() * sizeof(std::string);
      rows.push_back(std::move(row));
    }
    if (rows.empty()) {
      return std::nullopt;
    }
    const auto visit = [path = stream_.path(), names = header_,
                        rows = std::move(rows)](const RecordVisitor& visitor) {
      for (const CsvRow& row : rows) {
        text::jinja::Members members;
        for (size_t column = 0; column < names.size(); ++column) {
          if (!names[column].empty()) {
            members.emplace_back(names[column], RecordValue::string(row.cells[column]));
          }
        }
        try {
          if (!visitor(RecordValue::dict(members))) {
            return;
          }
        } catch (const Error& error) {
          throw Error(error.status(), fmt::format("{}:{}: {}", path.string(), row.line, error.what()));
        }
      }
    };
    return RecordBlock{visit, stream_.take_progress()};
  }

 private:
  std::string_view rest() const { return std::string_view(buffer_).substr(taken_); }
  std::string place() const { return fmt::format("{}:{}", stream_.path().string(), line_); }

  bool read_more() {
    if (has_ended_) {
      return false;
    }
    const std::string more = stream_.read();
    has_ended_ = more.empty();
    buffer_.erase(0, std::exchange(taken_, 0)).append(has_ended_ ? "\n" : more);
    return true;
  }

  void skip_blank_lines() {
    do {
      const size_t count =
          std::ranges::find_if(rest(), [](char byte) { return byte != '\n' && byte != '\r'; }) -
          rest().begin();
      line_ += std::ranges::count(rest().substr(0, count), '\n');
      taken_ += count;
    } while (rest().empty() && read_more());
  }

  // Without cells at the end of the file.
  CsvRow peek(char separator) {
    skip_blank_lines();
    for (int64_t size = 4 * kibibyte; !rest().empty(); size *= 2) {
      while (std::ssize(rest()) < size && read_more()) {
      }
      CsvRow row = first_row_in(rest().substr(0, size), separator, stream_.path());
      row.line = line_;
      if (!row.cells.empty()) {
        return row;
      }
      if (std::ssize(rest()) < size) {
        throw bad_input(
            "{}: a quotation mark in this row is never closed; correct it, or copy the file again if it is "
            "cut short",
            place());
      }
      if (size >= max_record_bytes) {
        throw bad_input("{}: the row is over the limit of {}; split long ones, and check its quotation marks",
                        place(), format_bytes(max_record_bytes));
      }
    }
    return {};
  }

  void skip(const CsvRow& row) {
    const std::string_view text = rest().substr(0, row.bytes);
    if (const size_t valid = valid_utf8_length(text); valid < text.size()) {
      TextPlace start{.line = line_};
      start.advance_over(text.substr(0, valid));
      throw invalid_utf8(stream_.path(), start, text[valid]);
    }
    if (text.find('\0') != std::string_view::npos) {
      throw bad_input("{}: the row has a NUL byte; save the file as UTF-8, or copy it again", place());
    }
    line_ += std::ranges::count(text, '\n');
    taken_ += row.bytes;
  }

  void require_sound(CsvRow& row) const {
    if (row.has_stray_quote) {
      throw bad_input(
          "{}:{}: a cell starts with a quotation mark, but has text after the one that closes it; put all of "
          "the cell in "
          "quotation marks, and double those within it",
          stream_.path().string(), row.line);
    }
    while (row.cells.size() > header_.size() && row.cells.back().empty()) {
      row.cells.pop_back();
    }
    if (row.cells.size() == header_.size()) {
      return;
    }
    throw bad_input(
        "{}:{}: the row has {}, but the header names {}; put each cell that has a {:?} or a line break in "
        "quotation marks, or copy the file again if it is cut short",
        stream_.path().string(), row.line, counted(std::ssize(row.cells), "cell"),
        counted(std::ssize(header_), "column"), separator_);
  }

  // With the separator that gives it the most cells.
  CsvRow widest_row() {
    CsvRow widest = peek(usual_separator_);
    separator_ = usual_separator_;
    const std::string_view line = rest().substr(0, rest().find_first_of("\r\n") + 1);
    for (const char separator : {',', ';', '\t', '|'}) {
      CsvRow row = first_row_in(line, separator, stream_.path());
      if (row.cells.size() <= widest.cells.size()) {
        continue;
      }
      widest = std::move(row);
      widest.line = line_;
      separator_ = separator;
    }
    return widest;
  }

  // Rows above it are a title, if each has fewer cells.
  void find_header(const MainColumns& columns) {
    const CsvRow first = widest_row();
    int64_t title_cells = 0;
    for (int above = 0; above <= max_title_rows; ++above) {
      const CsvRow row = widest_row();
      if (row.cells.empty() && above == 0) {
        return;
      }
      if (row.cells.empty()) {
        break;
      }
      skip(row);
      const bool is_header = std::ranges::any_of(row.cells, [&](const std::string& cell) {
        return std::ranges::count(columns.names, lower_case(trimmed(cell))) > 0;
      });
      if (is_header && title_cells < std::max<int64_t>(2, row.filled_cells())) {
        return adopt_header(row);
      }
      if (!row.cells.front().starts_with('#')) {
        title_cells = std::max(title_cells, row.filled_cells());
      }
    }
    std::string names;
    for (size_t column = 0; column < std::min<size_t>(first.cells.size(), 12); ++column) {
      names += (column > 0 ? ", " : "") + text::excerpt(first.cells[column]);
    }
    throw bad_input(
        "{}:{}: the header has no column {} (it has {}); start the file with a row of names, or set {}",
        stream_.path().string(), first.line, columns.examples, names, columns.keys);
  }

  void adopt_header(const CsvRow& row) {
    header_ = row.cells;
    const std::string where = fmt::format("{}:{}", stream_.path().string(), row.line);
    if (header_.size() > text::jinja::max_members) {
      throw bad_input("{}: the header has more than {} columns", where, text::jinja::max_members);
    }
    for (const std::string& name : header_) {
      if (!name.empty() && std::ranges::count(header_, name) > 1) {
        throw bad_input("{}: two columns are named {}; rename one", where, text::excerpt(name));
      }
    }
    const auto is_spaced = [](const std::string& name) { return name.starts_with(' '); };
    if (header_.size() > 1 && std::all_of(header_.begin() + 1, header_.end(), is_spaced)) {
      throw bad_input(
          "{}: the header has a space after each {:?}, so it is unclear whether those in the cells are part "
          "of the text; remove them",
          where, separator_);
    }
  }

  TextStream stream_;
  char separator_;
  char usual_separator_ = separator_;
  std::string buffer_;
  size_t taken_ = 0;
  int64_t line_ = 1;
  bool has_ended_ = false;
  std::vector<std::string> header_;
};

}  // namespace

std::unique_ptr<RecordReader> read_csv_records(const fs::path& path, const MainColumns& columns,
                                               char usual_separator) {
  return std::make_unique<CsvReader>(path, columns, usual_separator);
}

}  // namespace braid::data
