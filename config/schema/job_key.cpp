#include "config/schema/job_key.h"

#include "data/corpus/downloads.h"
#include "support/files.h"

namespace braid::config {

std::optional<std::array<double, 2>> NumberPairValue::read(const Section& section,
                                                           const std::string& key) const {
  const auto values = section.numbers(key, bounds);
  if (!values) {
    return std::nullopt;
  }
  if (values->size() != 2) {
    throw section.reject(key, fmt::format("it must be two numbers, such as {}", example));
  }
  return std::array{values->front(), values->back()};
}

std::optional<std::string> PathValue::text(const std::optional<std::filesystem::path>& path) {
  if (!path || path->empty()) {
    return std::nullopt;
  }
  return absolute_path(data::original_path(*path)).string();
}

}  // namespace braid::config
