// Reads `model.add_tokens`.
#pragma once

#include "config/toml/settings.h"
#include "models/config.h"

namespace braid::config {

inline constexpr const char* add_tokens_key = "model.add_tokens";
/// Where a manifest records the id of the first, so that its model can be built without the tokenizer.
inline constexpr const char* first_new_token_key = "model.first_new_token";

/// Gives the tokens of a job's [model] table the ids after the tokenizer's last, and adds them to `model`.
void read_new_tokens(const Section& section, const std::optional<std::filesystem::path>& tokenizer,
                     models::ModelConfig& model);

/// Those of a manifest's [model] table, whose `vocab` has been read.
data::NewTokens saved_new_tokens(const Section& section, const models::ModelConfig& model);

}  // namespace braid::config
