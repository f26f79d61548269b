#include "models/imported/allow_list.h"

#include <set>

#include "support/text.h"

namespace braid::models {

std::optional<AtenName> allowed_operator(std::string_view op) {
  static const std::vector<std::string> listed = split_at(BRAID_OPERATORS, ",");
  static const std::set<std::string> allowed(listed.begin(), listed.end());
  const std::vector<std::string> parts = split_at(op, ".");
  if (parts.size() != 3 || parts[0] != "aten" || !allowed.contains(parts[1])) {
    return std::nullopt;
  }
  return AtenName{.name = parts[1], .overload = parts[2] == "default" ? "" : parts[2]};
}

}  // namespace braid::models
