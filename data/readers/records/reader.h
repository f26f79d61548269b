// Reads the records of files in blocks, whatever their container. None holds memory that grows with a file.
#pragma once

#include <functional>

#include "data/chat/jinja/value.h"
#include "data/corpus/config.h"
#include "support/units.h"

namespace braid::data {

/// A record, or a value in one, as JSON would have it. Its text is valid UTF-8.
using RecordValue = text::jinja::Value;

inline constexpr int64_t max_record_bytes = 32 * mebibyte;
inline constexpr int64_t block_bytes = 256 * kibibyte;

/// Takes a record, which is a dict, and returns whether it wants the next.
using RecordVisitor = std::function<bool(const RecordValue& record)>;

/// Some records of one file, which any thread can parse.
struct RecordBlock {
  /// Errors, the visitor's too, are given the file and the place.
  std::function<void(const RecordVisitor&)> visit;
  int64_t input_bytes = 0;
};

class RecordReader {
 public:
  virtual ~RecordReader() = default;

  /// Empty after the last.
  virtual std::optional<RecordBlock> next() = 0;
};

/// How a CSV file's header is told from the titles above it.
struct MainColumns {
  std::vector<std::string> names;  ///< In lower case. The header has at least one.
  std::string examples;            ///< For the message if it has none: some of the names,
  std::string keys;                ///< and the job's keys that add others.
};

/// Reads the records of all the files, in order. Each file's container is detected from its first bytes, or
/// else its name, or else `format`.
std::unique_ptr<RecordReader> read_records(Paths files, DataFormat format, MainColumns columns);

/// JSON Lines, objects on several lines each, or arrays of objects.
std::unique_ptr<RecordReader> read_json_records(const std::filesystem::path& path);

/// These three are bad input in a build without Arrow.
std::unique_ptr<RecordReader> read_csv_records(const std::filesystem::path& path, const MainColumns& columns,
                                               char usual_separator);
std::unique_ptr<RecordReader> read_parquet_records(const std::filesystem::path& path);
std::unique_ptr<RecordReader> read_arrow_records(const std::filesystem::path& path);

}  // namespace braid::data
