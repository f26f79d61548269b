// The fields that stand beside a record's prompt or messages, in any schema. Each is used or refused by name.
#pragma once

#include "data/readers/records/schemas.h"

namespace braid::data {

/// Empty unless the value says true or false.
std::optional<bool> truth_of(const RecordValue& value);

/// The text of an answer, which must be there. `key` is the job's key that can name another field, if any.
std::string take_answer(Fields& fields, const std::string& name, std::string_view key = "completion_field");

/// Puts the record's system prompt, if it has one, before the messages.
void add_system(Fields& fields, Chat& chat);

/// The messages that lead up to an answer in Alpaca's schema: the system prompt, the history, and the
/// instruction with its input. A field among `used` is not an input.
Chat take_instruction(Fields& fields, std::string instruction, std::initializer_list<std::string_view> used);

/// Their contents, each with a line break after it.
std::string as_lines(const std::vector<ChatMessage>& messages);

/// Adds what else a chat template sees: tools, documents and `chat_template_kwargs`.
void add_variables(Fields& fields, bool has_bare_functions, Chat& chat);

/// Throws bad input if leaving this field out would change what `record` teaches.
void refuse_if_meaningful(const std::string& field, const RecordValue& value, const DataRecord& record,
                          RecordKind kind);

}  // namespace braid::data
