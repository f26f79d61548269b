#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "planner/json.h"

namespace braid {

/// A line of the metrics. The file may have been cut or edited, so nothing about it is taken for granted.
class LoggedEvent {
 public:
  explicit LoggedEvent(std::string_view line) : fields_(Json::parse(line, nullptr, /*allow_exceptions=*/false)) {}

  /// Empty if the line is no event.
  std::string kind() const { return text("event"); }
  int64_t step() const { return std::abs(number("step")) < 1e18 ? static_cast<int64_t>(number("step")) : 0; }

  /// Where the key is missing, these give null, NaN and nothing.
  Json field(const char* key) const { return fields_.contains(key) ? fields_.at(key) : Json(); }
  double number(const char* key) const { return field(key).is_number() ? field(key).get<double>() : NAN; }
  std::string text(const char* key) const {
    return field(key).is_string() ? field(key).get<std::string>() : "";
  }

 private:
  Json fields_;
};

}  // namespace braid
