#pragma once

#include "config/settings.h"
#include "models/config.h"

namespace braid {

/// Every key that any family takes.
std::vector<std::string> model_keys();

/// A job's [model] table, over its preset or its Hugging Face folder. A tokenizer gives `vocab` its default.
ModelConfig read_model(const Section& section, const std::optional<std::filesystem::path>& tokenizer = {});

/// The keys, as "model.layers", that make this model again. Those that only repeat a default are left out.
std::map<std::string, std::string> model_settings(const ModelConfig& model);
/// The model of a checkpoint's settings. `path` is for messages.
ModelConfig model_from_settings(const std::map<std::string, std::string>& saved,
                                const std::filesystem::path& path);

}  // namespace braid
