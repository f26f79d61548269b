// What a checkpoint needs beside its weights, so that it can be sampled and exported on any machine.
#pragma once

#include "data/datasets/job_data.h"
#include "support/files.h"

namespace braid::models {

struct ImportedModel;

/// How transformers prepares a model's images.
inline constexpr const char* preprocessor_config_file = "preprocessor_config.json";

/// A view of the files that a checkpoint carries.
class ModelFiles {
 public:
  explicit ModelFiles(FileSet files = {}) : files_(std::move(files)) {}

  /// Those of a job. `inherited` came with the weights in its `model.weights`.
  static ModelFiles of(const data::DatasetsConfig& config, const data::JobData& data,
                       const ModelFiles& inherited);
  /// The configs in a Hugging Face folder.
  static ModelFiles configs_in(const std::filesystem::path& folder);

  /// Adds an imported model's graph and constants, unless a checkpoint has no room for them.
  bool try_add(const ImportedModel& imported);
  /// Null unless it has them. `place` is for messages.
  std::shared_ptr<const ImportedModel> imported(const std::filesystem::path& place) const;

  const FileSet& all() const { return files_; }
  std::optional<std::string> config() const { return find("config.json"); }
  std::optional<std::string> generation_config() const { return find("generation_config.json"); }
  /// Only an imported model's is carried.
  std::optional<std::string> preprocessor_config() const { return find(preprocessor_config_file); }
  /// Null if there is none. `place` is for messages.
  std::shared_ptr<const data::Tokenizer> tokenizer(const std::filesystem::path& place) const;
  /// That chats were trained with, by the number of their corpus, from 1.
  std::map<int64_t, std::string> chat_templates() const;
  /// That ended the trained answers and documents. Empty if they are not recorded.
  std::optional<std::set<data::Token>> stop_tokens() const;

 private:
  std::optional<std::string> find(const std::string& name) const;

  FileSet files_;
};

}  // namespace braid::models
