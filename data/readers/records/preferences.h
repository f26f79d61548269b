// Converts a preference record of any schema to two records with the same prompt.
#pragma once

#include "data/readers/records/schemas.h"

namespace braid::data {

/// Each side is a prompt with its completion, or a chat. In a chat, the prompt is the messages at the start
/// that are not `is_trained`.
struct PreferencePair {
  DataRecord chosen;
  DataRecord rejected;
};

/// Any number of threads may use one at once.
class PreferenceConverter {
 public:
  /// A corpus's first record decides whether all are texts or chats.
  PreferenceConverter(const RecordValue& first, FieldNames names, InstructionForm instructions);

  RecordKind kind() const { return first_.kind; }
  /// Of the first record, such as `preference pairs after "prompt", as chats`.
  std::string description() const;
  /// Everything that affects `convert`, for the cache's key.
  std::string options() const;

  PreferencePair convert(const RecordValue& value) const;

 private:
  struct Schema {
    RecordKind kind = RecordKind::pair;
    std::optional<std::string> prompt;  // Without this field, the prompt is what both sides start with.
  };

  Schema schema_of(const Fields& fields) const;
  PreferencePair convert_texts(Fields& fields, const Schema& schema) const;
  PreferencePair convert_chats(Fields& fields, const Schema& schema) const;
  std::vector<ChatMessage> take_side(Fields& fields, const std::string& name) const;
  Chat take_prompt(Fields& fields, const std::string& name, const std::vector<ChatMessage>& chosen) const;

  FieldNames names_;
  InstructionForm instructions_;
  Schema first_;
};

}  // namespace braid::data
