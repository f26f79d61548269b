// A job's [data] table, which docs/data.md explains.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "data/corpus/config.h"
#include "data/datasets/task.h"
#include "data/tokenizers/new_tokens.h"
#include "support/options.h"

namespace braid::data {

/// A vocabulary far beyond the bytes suggests that a tokenizer was forgotten.
inline constexpr int64_t largest_byte_vocab = 1024;

/// One corpus.
struct SourceConfig {
  CorpusConfig corpus;
  Paths train;  ///< A Python dataset is one path: a folder, and in it "module:attribute".
  Paths validation;
  double validation_fraction = 0;
  std::optional<int64_t> samples;  ///< Train on only the first N.
  std::optional<double> weight;    ///< Its share of a mix's samples.
  std::string custom_format;       ///< The name of a format that a user's program has added.
  Options options;                 ///< The keys of that format.

  bool has_text() const { return data::has_text(corpus.format); }
};

/// How Python datasets are loaded.
struct PythonConfig {
  int64_t workers = 2;                     ///< For each dataset, on each rank.
  std::optional<std::string> interpreter;  ///< A path, or a name to look for on the PATH.
};

struct DataConfig {
  std::vector<SourceConfig> sources = std::vector<SourceConfig>(1);
  bool shuffle = true;
  std::optional<std::filesystem::path> tokenizer;  ///< Without one, text is bytes.
  bool is_tokenizer_given = false;                 ///< The job sets `data.tokenizer`, if only to "bytes".
  NewTokens new_tokens;                            ///< The model's, which the tokenizer gains.
  std::optional<int64_t> end_token;
  std::optional<int64_t> mask_token;
  double mask_rate = 0.15;
  double span_length = 3;
  bool augment = true;
  bool isolates_documents = false;
  std::filesystem::path cache;
  PythonConfig python;
};

/// What the samples must fit.
struct SampleShape {
  Task task = Task::custom;
  int64_t vocab = 0;
  int64_t sequence = 0;
  int64_t target_sequence = 0;
  int64_t pad_token = -1;
  int64_t classes = 0;
  std::vector<std::string> class_names;  ///< Empty if the model has none.
  std::vector<int64_t> image;            ///< [channels, height, width]
  Options options;                       ///< The model's own keys, for a user's data format.
  std::vector<std::string> field_names;  ///< An imported model's, in the order of its `forward`.
};

/// All that opening a job's data depends on.
struct DatasetsConfig {
  DataConfig data;
  SampleShape model;
  bool is_pretrained = false;
  std::optional<std::filesystem::path> model_folder;  ///< A Hugging Face folder, which may have a tokenizer.
  uint64_t seed = 0;
  std::optional<int64_t> eval_samples;
  bool has_pairs = false;  ///< Each sample is a preference pair.
};

}  // namespace braid::data
