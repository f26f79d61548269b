// Reads the fields of a record or a message, and tracks which are unused.
#pragma once

#include "data/readers/records/reader.h"

namespace braid::data {

/// "a string", "null"
std::string type_of(const RecordValue& value);

/// Whether it holds anything: a table has null, or an empty cell, where a record has no field.
bool has_content(const RecordValue& value);

/// A list or a dict. Tables hold these as text, in JSON or as Python writes them, which is then parsed.
/// `subject` names the value in messages.
RecordValue structured(const RecordValue& value, std::string_view subject);

/// Names match whatever their case, and whatever spaces are around them.
class Fields {
 public:
  /// `subject` is such as "message 2".
  Fields(RecordValue dict, std::string subject);

  /// Undefined if it is missing.
  RecordValue peek(std::string_view name) const;
  /// The first of the names that is there and is not null.
  std::optional<std::string> first_of(std::initializer_list<std::string_view> names) const;
  /// The same as `peek`, but the field is no longer among those that are `left`.
  RecordValue take(std::string_view name);

  /// One that must be there. `key` is the job's key that can name another field.
  RecordValue require(const std::string& name, std::string_view key);
  /// The same for a string.
  std::string require_text(const std::string& name, std::string_view key);
  /// Empty if it is missing or null.
  std::string optional_text(const std::optional<std::string>& name);

  /// Those that are not null, and have not been taken.
  text::jinja::Members left() const;
  /// "a", "b", and more
  std::string names() const;
  const std::string& subject() const { return subject_; }

  Error wrong_type(std::string_view name, std::string_view wanted, std::string_view key = "") const;

 private:
  size_t index_of(std::string_view name) const;

  RecordValue dict_;
  std::string subject_;
  std::vector<std::string> plain_names_;
  std::vector<bool> is_taken_;
};

}  // namespace braid::data
