#pragma once

#include <utility>
#include <vector>

#include "models/config.h"

namespace braid {

/// The shapes of well-known models, by the names that `model.preset` takes. Where `kv_heads` is zero, there
/// are as many as `heads`.
const std::vector<std::pair<std::string, ModelConfig>>& presets();

}  // namespace braid
