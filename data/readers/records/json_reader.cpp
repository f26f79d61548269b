#include <algorithm>

#include "data/chat/jinja/from_json.h"
#include "data/corpus/text_stream.h"
#include "data/readers/records/fields.h"
#include "data/readers/records/reader.h"
#include "support/first_error.h"

namespace braid::data {
namespace {

namespace fs = std::filesystem;

bool is_json_space(char byte) { return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n'; }

// One record's text.
struct JsonText {
  std::string text;
  TextPlace start;
  bool is_line = false;

  TextPlace place_of(size_t offset) const {
    TextPlace place = start;
    place.advance_over(std::string_view(text).substr(0, offset));
    return place;
  }
};

Error not_json(const fs::path& path, TextPlace place, std::string_view reason, std::string_view advice) {
  return bad_input("{}:{}:{}: this is not valid JSON: {}; {}", path.string(), place.line, place.column,
                   reason, advice);
}

Error syntax_error(const fs::path& path, const JsonText& record, const text::jinja::NotJson& error) {
  const TextPlace place = record.place_of(error.offset);
  if (error.offset >= record.text.size()) {
    return not_json(
        path, place, "it ends within a record",
        record.is_line
            ? "put each record on one line, as `jq -c .` does, or copy the file again if it is cut short"
            : "copy the file again if it is cut short");
  }
  const std::string_view rest = std::string_view(record.text).substr(error.offset);
  if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
    return not_json(path, place, "JSON has no NaN or Infinity", "write null instead");
  }
  if (rest.starts_with('\0')) {
    return not_json(path, place, *error.reason, "save the file as UTF-8, or copy it again");
  }
  if (rest.starts_with('/') || rest.starts_with('#')) {
    return not_json(path, place, "JSON has no comments", "remove it");
  }
  if (rest.starts_with('\'')) {
    return not_json(path, place, "JSON has no single quotes", "write it with json.dumps");
  }
  return not_json(path, place, *error.reason,
                  record.text.starts_with('{')
                      ? "correct or remove it"
                      : R"(correct or remove it, or set data.format = "text" if this is plain text)");
}

bool visit_json(const fs::path& path, const JsonText& record, const RecordVisitor& visitor) {
  if (const size_t valid = valid_utf8_length(record.text); valid < record.text.size()) {
    throw invalid_utf8(path, record.place_of(valid), record.text[valid]);
  }
  const auto placed = [&](const Error& error) {
    const std::string column = record.is_line ? "" : fmt::format(":{}", record.start.column);
    return Error(error.status(),
                 fmt::format("{}:{}{}: {}", path.string(), record.start.line, column, error.what()));
  };
  RecordValue value;
  try {
    value = text::jinja::from_json(record.text);
  } catch (const text::jinja::NotJson& error) {
    throw syntax_error(path, record, error);
  } catch (const Error& error) {
    throw placed(error);
  }
  try {
    if (value.is_dict()) {
      return visitor(value);
    }
    throw bad_input(R"(this is {}, but a record is an object, such as {{"text": "..."}}; make it one)",
                    type_of(value));
  } catch (const Error& error) {
    throw placed(error);
  }
}

// Only finds where each record ends, which leaves the parsing to other threads.
class JsonReader final : public RecordReader {
 public:
  explicit JsonReader(const fs::path& path) : stream_(path) {}

  std::optional<RecordBlock> next() override {
    std::vector<JsonText> records;
    // An earlier record may be the cause of an error here, so it is parsed first.
    error_.attempt([&] {
      for (int64_t bytes = 0; bytes < block_bytes && find_record();) {
        bytes += std::ssize(records.emplace_back(take_record()).text) + int64_t{sizeof(JsonText)};
      }
    });
    if (records.empty()) {
      error_.rethrow();
      return std::nullopt;
    }
    const auto visit = [path = stream_.path(), records = std::move(records)](const RecordVisitor& visitor) {
      for (const JsonText& record : records) {
        if (!visit_json(path, record, visitor)) {
          return;
        }
      }
    };
    return RecordBlock{visit, stream_.take_progress()};
  }

 private:
  enum class Layout { unknown, lines, values };
  enum class Expected { record, first_item, item, comma };

  std::string_view rest() const { return std::string_view(buffer_).substr(taken_); }

  // Whether the file has a byte that far ahead.
  bool has(size_t ahead) {
    while (taken_ + ahead >= buffer_.size()) {
      const std::string more = stream_.read();
      if (more.empty()) {
        return false;
      }
      buffer_.erase(0, std::exchange(taken_, 0)).append(more);
    }
    return true;
  }

  void skip(size_t count) {
    place_.advance_over(rest().substr(0, count));
    taken_ += count;
  }

  // Files that are joined with `cat` have byte order marks within them.
  bool skip_space() {
    while (has(0)) {
      skip(std::ranges::find_if_not(rest(), is_json_space) - rest().begin());
      if (rest().empty()) {
        continue;
      }
      const Encoding mark(has(2) ? rest().substr(0, 3) : "");
      if (mark.mark_bytes == 0 || mark.is_utf16) {
        return true;
      }
      taken_ += mark.mark_bytes;
    }
    return false;
  }

  // Moves past an array's brackets and commas.
  bool find_record() {
    while (skip_space()) {
      const char next = rest().front();
      if (expected_ == Expected::record && next == '[' && layout_ != Layout::lines) {
        layout_ = Layout::values;
        expected_ = Expected::first_item;
      } else if (next == ']' && expected_ != Expected::record) {
        expected_ = Expected::record;
      } else if (expected_ != Expected::comma) {
        if (expected_ != Expected::record) {
          expected_ = Expected::comma;
        }
        return true;
      } else if (next == ',') {
        expected_ = Expected::item;
      } else {
        throw not_json(stream_.path(), place_, "a comma or a ] must follow each record of an array",
                       "correct it");
      }
      skip(1);
    }
    if (expected_ == Expected::record) {
      return false;
    }
    throw not_json(stream_.path(), place_, "the array is never closed",
                   "copy the file again if it is cut short");
  }

  bool may_take(size_t size) {
    if (static_cast<int64_t>(size) <= max_record_bytes) {
      return has(size);
    }
    throw bad_input(
        "{}:{}: the {} is over the limit of {}; split long ones, and check its brackets and quotes",
        stream_.path().string(), place_.line, layout_ == Layout::values ? "record" : "line",
        format_bytes(max_record_bytes));
  }

  size_t line_size() {
    size_t size = 0;
    while (may_take(size)) {
      const std::string_view line = rest().substr(0, rest().find('\n', size));
      size = std::min(line.find('\r', size), line.size());
      if (size < rest().size()) {
        break;
      }
    }
    may_take(size);
    return size;
  }

  // A string cannot have a line break, so one ends the record, and the parser then says what is wrong.
  size_t value_size() {
    size_t size = 0;
    bool is_quoted = false;
    for (int64_t depth = 0; may_take(size);) {
      const char byte = buffer_[taken_ + size++];
      if (is_quoted && byte == '\\' && has(size)) {
        ++size;
      }
      if (byte == '"') {
        is_quoted = !is_quoted;
      }
      if (byte == '\n' && (is_quoted || depth == 0)) {
        break;
      }
      if (is_quoted) {
        continue;
      }
      if (byte == ',' && depth == 0 && size > 1) {
        return size - 1;
      }
      if (byte == '{' || byte == '[') {
        ++depth;
      }
      if ((byte == '}' || byte == ']') && --depth <= 0) {
        return depth < 0 && size > 1 ? size - 1 : size;
      }
    }
    return size;
  }

  JsonText take_record() {
    if (layout_ == Layout::unknown) {
      // Pretty-printers start with a line that is only a brace.
      const size_t size = line_size();
      const std::string_view line = rest().substr(0, size);
      layout_ = line.find_first_not_of(" \t", 1) == std::string_view::npos ? Layout::values : Layout::lines;
    }
    const size_t size = layout_ == Layout::lines ? line_size() : value_size();
    JsonText record{std::string(rest().substr(0, size)), place_, layout_ == Layout::lines};
    skip(size);
    return record;
  }

  TextStream stream_;
  FirstError error_;
  std::string buffer_;
  size_t taken_ = 0;
  TextPlace place_;
  Layout layout_ = Layout::unknown;
  Expected expected_ = Expected::record;
};

}  // namespace

std::unique_ptr<RecordReader> read_json_records(const fs::path& path) {
  return std::make_unique<JsonReader>(path);
}

}  // namespace braid::data
