// A job's [data] and [[data.mix]] tables: their entries in the job schema, and the checks between them.
#pragma once

#include "config/schema/job.h"
#include "config/schema/job_key.h"

namespace braid::config {

/// The keys that only [data] itself may have.
JobKeys<data::DataConfig> data_keys(const models::ModelConfig& model);
/// The keys of one corpus, in [data] or in a [[data.mix]]. `model` must outlive them.
JobKeys<data::SourceConfig> source_keys(const models::ModelConfig& model);
/// The names of those, and of the keys that a user's formats add.
std::vector<std::string> source_key_names();

/// The tokenizer that `data.tokenizer` names. Empty for "bytes", or if the key is absent.
std::optional<std::filesystem::path> named_tokenizer(const Section& data);
/// The same, but if the key is absent, the one in `model.from`, if that has one.
std::optional<std::filesystem::path> tokenizer_of(const Section& data, const Job& job);

/// Of `job`, it needs the model, the model's folder and the output folder.
data::DataConfig read_data(const Settings& settings, const std::filesystem::path& file, const Job& job);

/// Adds what a manifest records of the job's data.
void record_data(SettingTexts& texts, const Job& job);

}  // namespace braid::config
