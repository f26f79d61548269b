#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>

namespace braid {

/// The job keys of a user's own model or data, by name. Where they are declared, each value is the key's
/// default, and gives its type. A path is taken from the job file's folder.
struct Options {
  using Value = std::variant<bool, int64_t, double, std::string, std::filesystem::path>;

  std::map<std::string, Value> values;

  /// Each throws if no key of that name and type was declared.
  bool flag(const std::string& key) const;
  int64_t integer(const std::string& key) const;
  double number(const std::string& key) const;
  const std::string& text(const std::string& key) const;
  const std::filesystem::path& path(const std::string& key) const;
};

}  // namespace braid
