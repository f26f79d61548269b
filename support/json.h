// Reads JSON that may hold anything: tokenizers, Hugging Face configs, checkpoint manifests and metrics.
// To write JSON, use nlohmann's types directly.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"

namespace braid {

/// The limits on a document, and the wording of its errors.
struct JsonOptions {
  /// Starts every error, followed by a colon, unless it is empty. Usually the file's path.
  std::string subject;
  /// Ends every error whose rule has no advice of its own, unless it is empty.
  std::string advice = "correct the file, or get it again";
  /// The deepest nesting of lists and objects. It is checked before parsing.
  int max_depth = 32;
  int64_t max_bytes = INT64_MAX;
};

/// A read-only value in a JSON document. It is cheap to copy, and keeps the document alive.
///
/// Asking for the wrong type throws bad input that gives the path and the value:
///   config.json: rope_scaling.factor is "two", but it must be a number; correct the file, or get it again
/// A missing key gives a null value, so `config["rope_scaling"]["factor"].number_or(1)` needs no checks.
class JsonValue {
 public:
  /// A missing value.
  JsonValue() = default;

  /// Throws bad input unless `text` is a JSON object within the limits.
  static JsonValue parse(std::string_view text, const JsonOptions& options = {});
  /// Gives null where `parse` would throw, for files whose damaged lines are skipped.
  static JsonValue parse_or_null(std::string_view text, const JsonOptions& options = {});
  /// Wraps a document that was built or edited in memory. The limits are not checked.
  static JsonValue from(nlohmann::json document, const JsonOptions& options = {});

  /// False if the value is missing or null.
  explicit operator bool() const;
  bool is_bool() const;
  bool is_integer() const;
  /// True for integers too.
  bool is_number() const;
  bool is_string() const;
  bool is_list() const;
  bool is_object() const;

  /// Whether this object has the key, even with a null value.
  bool has(std::string_view key) const;
  /// A member of an object. Null counts as an empty object here and in `each_member`.
  JsonValue operator[](std::string_view key) const;
  /// Visits the members sorted by key. Neither this nor `dump` keeps the order of the file.
  void each_member(const std::function<void(const std::string& key, const JsonValue& value)>& visit) const;

  /// The length of a list. Null counts as an empty list here and in `items`.
  size_t size() const;
  JsonValue at(size_t index) const;
  std::vector<JsonValue> items() const;

  /// This value, which must not be missing or null.
  JsonValue required() const;

  bool boolean() const;
  /// An integer from `min` to `max`, both included.
  int64_t integer(int64_t min = INT64_MIN, int64_t max = INT64_MAX) const;
  double number() const;
  /// Valid as long as any value of the document lives.
  const std::string& string() const;

  /// These give `fallback` for a missing or null value. A value of another type is still an error.
  bool boolean_or(bool fallback) const;
  int64_t integer_or(int64_t fallback, int64_t min = INT64_MIN, int64_t max = INT64_MAX) const;
  double number_or(double fallback) const;
  std::string string_or(std::string_view fallback) const;

  /// The value as JSON text, on one line.
  std::string dump() const;
  /// The underlying value, to copy and edit or to compare. It is null for a missing value.
  const nlohmann::json& raw() const;

  /// Such as `model.merges[3]`. Empty for the whole document. It searches the document, so it is slow.
  std::string path() const;
  /// The error "SUBJECT: PATH is VALUE, but RULE; ADVICE". A rule with a semicolon has its own advice.
  Error error(std::string_view rule) const;

 private:
  struct Document;

  JsonValue child(const nlohmann::json* value) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  /// For a missing value, the nearest ancestor that exists and the keys that lead on from it.
  const nlohmann::json* ancestor_ = nullptr;
  std::string missing_path_;
};

}  // namespace braid
