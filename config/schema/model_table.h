// Reads and writes a job's [model] table, from the keys that its family declares.
#pragma once

#include "config/toml/settings.h"
#include "models/config.h"

namespace braid::config {

/// The settings by which a manifest identifies an imported model's two files.
inline constexpr const char* graph_checksum_key = "model.graph_checksum";
inline constexpr const char* constants_checksum_key = "model.constants_checksum";

/// Every key that any family takes.
std::vector<std::string> model_keys();

/// A job's [model] table, over its preset or its folder. A tokenizer gives `vocab` its default. `hub_name` is
/// what the job calls a folder that is a download.
models::ModelConfig read_model(const Section& section,
                               const std::optional<std::filesystem::path>& tokenizer = {},
                               const std::optional<std::string>& hub_name = {});

/// A sentence, if a pretrained model's `sequence` exceeds what its rotary positions were trained or scaled
/// for.
std::optional<std::string> context_length_warning(const models::ModelConfig& pretrained);

/// The settings, such as "model.layers" and "lora.rank", that describe this model in a manifest. Most of
/// those that only repeat a default are left out.
std::map<std::string, std::string> model_settings(const models::ModelConfig& model);
/// The default that such `settings` leave a key such as "experts" to, if their family has it and it has a
/// value.
std::optional<std::string> default_model_setting(const std::map<std::string, std::string>& settings,
                                                 std::string_view name);
bool describes_imported_model(const std::map<std::string, std::string>& settings);
bool describes_graph(const std::map<std::string, std::string>& settings,
                     const models::ImportedModel& imported);
/// The model of a checkpoint's settings. `path` is for messages. Those of an imported model are bad input
/// without its graph.
models::ModelConfig model_from_settings(
    const std::map<std::string, std::string>& saved, const std::filesystem::path& path,
    const std::shared_ptr<const models::ImportedModel>& imported = nullptr);

/// Whether two jobs' settings differ in the family, or in a key that is declared `OnResume::fixed`. The
/// caller must also compare the parameters' shapes. `now` must be of a family that this program has.
bool fixed_model_keys_differ(const std::map<std::string, std::string>& saved,
                             const std::map<std::string, std::string>& now);

}  // namespace braid::config
