#pragma once

#include "config/job.h"
#include "config/settings.h"

namespace braid {

/// The keys that each corpus of a mix may have, and those that only [data] itself may.
std::vector<std::string> source_keys();
std::vector<std::string> shared_data_keys();

/// The one that `data.tokenizer` names, or else the one in `model.from`, if there is one.
std::optional<std::filesystem::path> tokenizer_of(const Settings& settings,
                                                  const std::filesystem::path& file);

/// A job's [data] table, with its [[data.mix]] tables. Of `job`, it needs the model and the output folder.
DataConfig read_data(const Settings& settings, const std::filesystem::path& file, const Job& job);

}  // namespace braid
