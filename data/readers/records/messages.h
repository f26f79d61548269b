// Messages and tools, from OpenAI's form or ShareGPT's.
#pragma once

#include "data/chat/chat.h"
#include "data/readers/records/fields.h"

namespace braid::data {

/// Appends the messages of a list. `field` is the record's that holds it.
void add_messages(const RecordValue& list, const std::string& field, const FieldNames& names, Chat& chat);

/// Whether it is a list of messages, or the text of one.
bool holds_messages(const RecordValue& value);

/// As templates take them. ShareGPT lists bare functions, so with `wraps` each becomes a tool of that type.
RecordValue tools_from(const RecordValue& value, bool wraps);

}  // namespace braid::data
