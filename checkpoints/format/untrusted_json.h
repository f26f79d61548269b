// JSON from a file that may hold anything. Whatever is wrong with it is thrown as `Malformed`, or as one of
// the JSON library's own exceptions.
#pragma once

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "parallel/plan/spec.h"

namespace braid {

inline constexpr int64_t most_json_bytes = 100'000'000;
inline constexpr int most_json_depth = 16;
inline constexpr int most_dimensions = 8;
inline constexpr int64_t most_elements = int64_t{1} << 48;

struct Malformed : std::runtime_error {
  using runtime_error::runtime_error;
};

/// An object, within the limits on size and depth.
nlohmann::json parse_object(std::string_view text);

/// A whole number from 0 to `most`.
int64_t count_from(const nlohmann::json& value, int64_t most = int64_t{1} << 60);

/// Two of those, in order.
Range range_from(const nlohmann::json& pair, int64_t most);

/// Within the limits on dimensions and elements.
Shape shape_from(const nlohmann::json& sizes);

/// These give `value` if it is of that kind. The library would treat anything as a list of one.
const nlohmann::json& array_from(const nlohmann::json& value);
const nlohmann::json& object_from(const nlohmann::json& value);

}  // namespace braid
