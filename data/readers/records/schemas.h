// Converts a record of any schema (text, prompt/completion, Alpaca, ShareGPT or OpenAI messages) to one form.
// A field that affects a record's meaning is either used or refused by name.
#pragma once

#include <set>

#include "data/chat/chat.h"
#include "data/readers/records/fields.h"

namespace braid::data {

/// A `pair` is a prompt/completion record. The values of this and of `InstructionForm` are part of cache
/// keys.
enum class RecordKind { document = 0, pair = 1, chat = 2 };

/// Only the fields of its kind are set.
struct DataRecord {
  std::string text;
  std::string prompt;
  std::string completion;
  Chat chat;
  std::vector<std::string> unused_fields;
};

/// The columns by which the header of a table of such records is found.
MainColumns main_columns(const FieldNames& names);

/// What the model can take, which decides what an instruction and its answer become.
enum class InstructionForm { chat = 0, chat_even_of_pairs = 1, one_text = 2, source_and_target = 3 };

/// Any number of threads may use one at once.
class RecordConverter {
 public:
  /// A corpus's first record sets the kind of all. Naming the fields of two kinds is bad input.
  RecordConverter(const RecordValue& first, FieldNames names, InstructionForm instructions);

  RecordKind kind() const { return kind_of(first_); }
  /// Of the first record, such as "Alpaca instructions, as chats".
  std::string description() const;
  /// Everything that affects `convert`, for the cache's key.
  std::string options() const;

  DataRecord convert(const RecordValue& value) const;

 private:
  enum class Form { document, pair, instruction, messages, message_pair };

  struct Schema {
    Form form = Form::document;
    std::string field;   // That holds the text, the messages or the prompt.
    std::string answer;  // That holds the completion.
  };

  std::optional<Schema> schema_of(const Fields& fields) const;
  Schema pair_schema(const Fields& fields, const std::string& prompt, const std::string& completion) const;
  RecordKind kind_of(const Schema& schema) const;
  void refuse_preferences(const Fields& fields, const Schema* schema) const;
  DataRecord convert_instruction(Fields& fields, const Schema& schema) const;
  Chat convert_chat(Fields& fields, const Schema& schema) const;

  FieldNames names_;
  InstructionForm instructions_;
  Schema first_;
};

/// Throws bad input if the job names the fields of two kinds of record.
void check_field_names(const FieldNames& names);

}  // namespace braid::data
