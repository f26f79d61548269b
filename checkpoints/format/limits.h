// The limits on the JSON of a manifest or a safetensors header, and readers of values that enforce them.
#pragma once

#include <map>

#include "parallel/plan/spec.h"
#include "support/json.h"

namespace braid::checkpoints {

inline constexpr int64_t max_checkpoint_json_bytes = 100'000'000;
inline constexpr int64_t max_tensor_elements = int64_t{1} << 48;

/// `subject` starts each error, unless it is empty.
JsonOptions checkpoint_json_options(std::string subject = "");

/// A pair of offsets in order, each from 0 to `max_tensor_elements`.
Range read_range(const JsonValue& pair);

/// At most 8 dimensions and `max_tensor_elements` elements.
Shape read_shape(const JsonValue& sizes);

/// An object whose values are all strings.
std::map<std::string, std::string> read_string_map(const JsonValue& object);

}  // namespace braid::checkpoints
