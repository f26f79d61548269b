// Reads the config of a model's folder, whether Hugging Face's or an imported one.
#pragma once

#include <filesystem>
#include <string_view>

#include "models/config.h"

namespace braid::models {

/// Whether it has a config.json or a graph.json.
bool has_model_config(const std::filesystem::path& folder);

/// A graph.json takes precedence. If no family can be the model, the error gives the command that imports
/// `source`, the folder or the Hub's name as the user gave it, and ends in `next_step`, which says what to do
/// with that command's OUT.
ModelConfig read_pretrained(const std::filesystem::path& folder, const std::string& source,
                            std::string_view next_step);

}  // namespace braid::models
