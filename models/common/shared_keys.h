// The keys of [model] that several families take, which are the fields of `ModelConfig`.
#pragma once

#include "models/key.h"

namespace braid::models {

inline constexpr int64_t max_layers = 1024;
inline constexpr int64_t max_hidden = 1 << 17;

/// The declaration of one of them, such as "kv_heads". `default_value` replaces its usual default.
ModelKey common_key(std::string_view name, const ModelDefault& default_value = {});

/// The keys that every transformer takes, followed by `more`. A key replaces an earlier one of its name.
std::vector<ModelKey> transformer_keys(const std::vector<ModelKey>& more = {});

}  // namespace braid::models
