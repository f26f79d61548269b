#include "checkpoints/format/limits.h"

namespace braid::checkpoints {

JsonOptions checkpoint_json_options(std::string subject) {
  return {
      .subject = std::move(subject), .advice = "", .max_depth = 16, .max_bytes = max_checkpoint_json_bytes};
}

Range read_range(const JsonValue& pair) {
  if (pair.size() != 2) {
    throw pair.error("it must be a pair");
  }
  const int64_t end = pair.at(1).integer(0, max_tensor_elements);
  return {pair.at(0).integer(0, end), end};
}

Shape read_shape(const JsonValue& sizes) {
  constexpr size_t max_dimensions = 8;
  if (sizes.required().size() > max_dimensions) {
    throw sizes.error(fmt::format("a shape has at most {} dimensions", max_dimensions));
  }
  Shape shape;
  int64_t max_size = max_tensor_elements;
  for (const JsonValue& size : sizes.items()) {
    max_size /= std::max<int64_t>(1, shape.emplace_back(size.integer(0, max_size)));
  }
  return shape;
}

std::map<std::string, std::string> read_string_map(const JsonValue& object) {
  std::map<std::string, std::string> strings;
  object.required().each_member(
      [&](const std::string& key, const JsonValue& value) { strings[key] = value.string(); });
  return strings;
}

}  // namespace braid::checkpoints
