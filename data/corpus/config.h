// The data formats, and the settings for reading a corpus.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace braid::data {

enum class DataFormat {
  text,
  tokens,
  synthetic,
  jsonl,
  json,
  csv,
  tsv,
  parquet,
  arrow,
  megatron,
  cifar10,
  cifar100,
  python,
  custom
};
inline constexpr std::array data_format_names = {"text",    "tokens",   "synthetic", "jsonl", "json",
                                                 "csv",     "tsv",      "parquet",   "arrow", "megatron",
                                                 "cifar10", "cifar100", "python"};

inline const char* format_name(DataFormat format) {
  return data_format_names.at(static_cast<size_t>(format));
}

/// Whether Braid itself reads it from files.
inline bool has_files(DataFormat format) {
  using enum DataFormat;
  return format != synthetic && format != python && format != custom;
}

/// Whether its files hold documents, pairs or chats.
inline bool has_records(DataFormat format) {
  using enum DataFormat;
  return format == jsonl || format == json || format == csv || format == tsv || format == parquet ||
         format == arrow;
}

/// Whether its files hold text, which a tokenizer encodes.
inline bool has_text(DataFormat format) { return format == DataFormat::text || has_records(format); }

/// Whether an example that is longer than the model's sequence is truncated or dropped.
/// The values are part of cache keys.
enum class Overlong { cut, drop };

/// The names of a record's fields, where the job gives them. Each is the key `data.NAME_field`, and is
/// found from the records by default.
struct FieldNames {
  std::optional<std::string> text;
  std::optional<std::string> prompt;
  std::optional<std::string> completion;
  std::optional<std::string> messages;
  std::optional<std::string> role;
  std::optional<std::string> content;
  std::optional<std::string> text_pair;
  std::optional<std::string> label;
};

/// Each is a file, or a pattern such as `shards/*.bin`, whose matches are taken in order of name.
using Paths = std::vector<std::filesystem::path>;

/// How a corpus's files are read. Each field is a key of a job's [data] table.
struct CorpusConfig {
  DataFormat format = DataFormat::synthetic;
  std::optional<std::string> dtype;  ///< Of a token file without a header.
  FieldNames fields;
  std::optional<std::string> chat_template;  ///< Its source, "chatml" or "tokenizer".
  bool pack = true;                          ///< Sequence packing. Without it, each document is one example.
  Overlong overlong = Overlong::cut;
  bool coarse_labels = false;  ///< CIFAR-100's 20 groups, instead of its 100 classes.
};

}  // namespace braid::data
