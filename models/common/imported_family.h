// The [model] table of a graph that was exported from PyTorch.
#pragma once

#include "models/config.h"
#include "models/imported/imported_model.h"

namespace braid::models {

inline constexpr const char* imported_family_name = "imported";

/// With the graph's sizes, and the longest sequence that it allows.
ModelConfig imported_config(std::shared_ptr<const ImportedModel> imported);

bool has_batch_norm(const Graph& graph);

/// A copy whose nodes have a dropout rate of zero. Its files and its checksum are the original's.
std::shared_ptr<const ImportedModel> without_dropout(const ImportedModel& imported);

}  // namespace braid::models
