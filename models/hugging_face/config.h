// Converts transformers' `config.json` to and from a model's config, through its family's adapter.
#pragma once

#include <filesystem>

#include "models/config.h"
#include "support/json.h"

namespace braid::models {

/// Parses the text of a JSON file of a Hugging Face folder. `file` is for messages.
JsonValue parse_hugging_face_json(std::string_view text, const std::filesystem::path& file);

/// The model that a Hugging Face folder holds. An unsupported architecture or setting is bad input, and the
/// error names it. Of a multimodal model, it is the language model.
ModelConfig read_hugging_face_config(const std::filesystem::path& folder);
/// The same from the text of its `config.json`, which lies at `file`.
ModelConfig parse_hugging_face_config(std::string_view text, const std::filesystem::path& file);

/// Whether that folder's files may leave out the output layer, because it is tied to the embedding.
bool ties_embeddings(const std::filesystem::path& folder);

/// Whether transformers has this family.
bool has_hugging_face_form(const ModelConfig& config);

/// What a `config.json` says beyond the model's config.
struct ExportDetails {
  std::string dtype;
  std::optional<int64_t> begin_token;
  std::vector<int64_t> end_tokens;
  /// The base model's file. An export keeps all of it that is still true.
  std::optional<std::string> source;
};

/// The text of the model's `config.json`. It is bad input if transformers' class cannot be such a model.
std::string hugging_face_config(const ModelConfig& config, const ExportDetails& details);

/// The same for an imported model, whose shape training never changes.
std::string imported_hugging_face_config(const ExportDetails& details);

/// The `eos_token_id` of a `config.json` or a `generation_config.json`, which is one id or a list.
std::vector<int64_t> end_tokens_in(std::string_view config);
std::string with_end_tokens(std::string_view config, const std::vector<int64_t>& tokens);

}  // namespace braid::models
