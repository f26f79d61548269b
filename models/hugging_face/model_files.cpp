#include "models/hugging_face/model_files.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoints/format/embedded_files.h"
#include "data/chat/chat.h"
#include "data/tokenizers/input_checks.h"
#include "models/hugging_face/config.h"
#include "models/imported/imported_model.h"
#include "support/first_error.h"
#include "support/text.h"

namespace braid::models {
namespace {

constexpr std::array config_names = {"config.json", "generation_config.json"};
constexpr std::string_view template_prefix = "chat_templates/";
constexpr const char* stop_tokens_name = "stop_tokens";

// It leaves room in a shard's header for DPO's references.
constexpr size_t max_bytes_with_graph = 48'000'000;

size_t total_bytes(const FileSet& files) {
  size_t bytes = 0;
  for (const auto& [name, content] : files) {
    bytes += content.size();
  }
  return bytes;
}

FileSet tokenizer_files_of(const data::DatasetsConfig& config, const data::JobData& data) {
  // Token files can be trained on with a tokenizer that is not supported.
  FileSet files;
  FirstError().attempt([&] {
    if (config.data.tokenizer) {
      files = (data.tokenizer ? data.tokenizer
                              : data::open_tokenizer(*config.data.tokenizer, config.data.new_tokens))
                  ->files();
    }
  });
  return total_bytes(files) <= checkpoints::max_embedded_bytes ? files : FileSet();
}

}  // namespace

ModelFiles ModelFiles::configs_in(const std::filesystem::path& folder) {
  FileSet files;
  for (const char* name : config_names) {
    if (!is_absent(folder / name)) {
      files[name] = read_bytes(folder / name);
    }
  }
  return ModelFiles(std::move(files));
}

ModelFiles ModelFiles::of(const data::DatasetsConfig& config, const data::JobData& data,
                          const ModelFiles& inherited) {
  FileSet files = tokenizer_files_of(config, data);
  if (config.model_folder) {
    // An export must be able to read them, and a checkpoint's copy cannot be corrected.
    for (const auto& [name, content] : configs_in(*config.model_folder).files_) {
      data::text::with_subject((*config.model_folder / name).string(), [&] { end_tokens_in(content); });
      files[name] = content;
    }
    const std::filesystem::path preprocessor = *config.model_folder / preprocessor_config_file;
    if (is_imported_folder(*config.model_folder) && !is_absent(preprocessor)) {
      parse_hugging_face_json(files[preprocessor_config_file] = read_bytes(preprocessor), preprocessor);
    }
  }
  for (const char* name : config_names) {
    if (const auto content = inherited.find(name)) {
      files.try_emplace(name, *content);
    }
  }
  std::set<data::Token> stops = inherited.stop_tokens().value_or(std::set<data::Token>());
  std::map<int64_t, std::string> templates;
  for (size_t index = 0; index < data.summaries.size(); ++index) {
    const data::SourceSummary& summary = data.summaries[index];
    stops.insert(summary.tally.stop_tokens.begin(), summary.tally.stop_tokens.end());
    if (summary.chat_template) {
      templates[static_cast<int64_t>(index) + 1] = data::jinja_source(*summary.chat_template);
    }
  }
  for (const auto& [number, source] : templates.empty() ? inherited.chat_templates() : templates) {
    files[fmt::format("{}{}", template_prefix, number)] = source;
  }
  files[stop_tokens_name] = fmt::to_string(fmt::join(stops, " "));
  return ModelFiles(std::move(files));
}

bool ModelFiles::try_add(const ImportedModel& imported) {
  if (total_bytes(files_) + imported.graph_text.size() + imported.constants_bytes.size() >
      max_bytes_with_graph) {
    return false;
  }
  files_[graph_file] = imported.graph_text;
  files_[constants_file] = imported.constants_bytes;
  return true;
}

std::shared_ptr<const ImportedModel> ModelFiles::imported(const std::filesystem::path& place) const {
  if (!files_.contains(graph_file) || !files_.contains(constants_file)) {
    return nullptr;
  }
  return parse_imported(files_.at(graph_file), files_.at(constants_file), place.string());
}

std::optional<std::string> ModelFiles::find(const std::string& name) const {
  return files_.contains(name) ? std::optional(files_.at(name)) : std::nullopt;
}

std::shared_ptr<const data::Tokenizer> ModelFiles::tokenizer(const std::filesystem::path& place) const {
  const bool has_one = std::ranges::any_of(data::tokenizer_file_names,
                                           [&](const char* name) { return files_.contains(name); });
  return has_one ? data::open_tokenizer(files_, place) : nullptr;
}

std::map<int64_t, std::string> ModelFiles::chat_templates() const {
  std::map<int64_t, std::string> templates;
  for (const auto& [name, source] : files_) {
    if (name.starts_with(template_prefix)) {
      templates[parse_integer(name.substr(template_prefix.size())).value_or(0)] = source;
    }
  }
  return templates;
}

std::optional<std::set<data::Token>> ModelFiles::stop_tokens() const {
  const std::optional<std::string> text = find(stop_tokens_name);
  if (!text) {
    return std::nullopt;
  }
  std::set<data::Token> tokens;
  for (const std::string& word : split_at(*text, " ")) {
    if (const auto id = parse_integer(word)) {
      tokens.insert(static_cast<data::Token>(*id));
    }
  }
  return tokens;
}

}  // namespace braid::models
