#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "data/tokenizers/tokenizer.h"
#include "support/error.h"

namespace braid::text {

/// A value in a JSON file that may hold anything. Asking for the wrong kind is bad input that says where the
/// value lies. One that is missing is null. Any of them keeps the whole document alive.
class Json {
 public:
  Json() = default;
  /// `text` must be an object.
  static Json parse(std::string_view text);

  explicit operator bool() const;
  bool is_text() const;
  bool is_list() const;
  /// Whether the key is there, even with null.
  bool has(std::string_view key) const;

  /// A member of an object or of null.
  Json operator[](std::string_view key) const;
  Json at(size_t index) const;
  /// Of a list. Null has none.
  size_t size() const;
  std::vector<Json> items() const;
  void each_member(const std::function<void(const std::string& key, const Json& value)>& visit) const;

  /// As JSON, on one line.
  std::string dump() const;
  const std::string& text() const;
  std::string text_or(std::string_view otherwise) const;
  bool flag_or(bool otherwise) const;
  double number() const;
  /// A whole number that is not negative, such as an id.
  int32_t count() const;

  /// "model.dropout is 0.1, but " and then `rule`.
  Error wrong(std::string_view rule) const;
  /// For a name that is not among the `known`.
  Error unsupported(std::string_view known) const;

 private:
  Json child(const nlohmann::json* value) const;

  std::shared_ptr<const nlohmann::json> root_;
  const nlohmann::json* value_ = nullptr;
  /// For a missing value, the nearest one that exists and the keys from there.
  const nlohmann::json* parent_ = nullptr;
  std::string missing_path_;
};

/// The result of `work`. Its errors are given `subject` at their start.
template <class Work>
auto about(std::string_view subject, Work work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("{}: {}", subject, error.what()));
  }
}

}  // namespace braid::text
