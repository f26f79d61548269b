// What a line of JSON holds. Whatever is wrong with one is bad input, by file and line.
#pragma once

#include "corpus/lines.h"
#include "text/chat.h"

namespace braid {

enum class RecordKind { document, pair, chat };

/// Only the fields of its kind are set.
struct JsonRecord {
  std::string text;
  std::string prompt;
  std::string completion;
  std::vector<ChatMessage> messages;
};

/// The kind whose fields the job names, if it names any. Naming those of two kinds is bad input.
std::optional<RecordKind> kind_named_by(const FieldNames& fields);

/// The kind whose usual fields the line has.
RecordKind kind_of(const Line& line);

/// The names under which records of that kind are read.
std::vector<std::string> field_names(RecordKind kind, const FieldNames& fields);

/// ShareGPT's roles, "human" and "gpt", become "user" and "assistant".
JsonRecord parse_record(const Line& line, RecordKind kind, const FieldNames& fields);

}  // namespace braid
