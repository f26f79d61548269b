// The [model] table of a graph that was exported from PyTorch.
#pragma once

#include "models/config.h"
#include "models/imported/imported_model.h"

namespace braid::models {

inline constexpr const char* imported_family_name = "imported";

/// With the graph's sizes, and the longest sequence that it allows.
ModelConfig imported_config(std::shared_ptr<const ImportedModel> imported);

bool has_batch_norm(const Graph& graph);

}  // namespace braid::models
