// Reads and writes a job's [model] table, from the keys that its family declares.
#pragma once

#include "config/toml/settings.h"
#include "models/config.h"

namespace braid::config {

/// Every key that any family takes.
std::vector<std::string> model_keys();

/// A job's [model] table, over its preset or its Hugging Face folder. A tokenizer gives `vocab` its default.
models::ModelConfig read_model(const Section& section,
                               const std::optional<std::filesystem::path>& tokenizer = {});

/// The settings, such as "model.layers" and "lora.rank", that describe this model in a manifest. Most of
/// those that only repeat a default are left out.
std::map<std::string, std::string> model_settings(const models::ModelConfig& model);
/// The model of a checkpoint's settings. `path` is for messages.
models::ModelConfig model_from_settings(const std::map<std::string, std::string>& saved,
                                        const std::filesystem::path& path);

/// Whether two jobs' settings differ in the family, or in a key that is declared `OnResume::fixed`. The
/// caller must also compare the parameters' shapes. `now` must be of a family that this program has.
bool fixed_model_keys_differ(const std::map<std::string, std::string>& saved,
                             const std::map<std::string, std::string>& now);

}  // namespace braid::config
