#include "data/readers/records/schemas.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/readers/records/messages.h"
#include "data/readers/records/side_fields.h"
#include "support/text.h"

namespace braid::data {
namespace {

const char* describe_kind(RecordKind kind) {
  if (kind == RecordKind::document) {
    return "a document";
  }
  return kind == RecordKind::pair ? "a pair" : "a chat";
}

// The keys that train on only the chosen answers of such a record.
std::string keys_for_chosen(const Fields& fields) {
  const RecordValue chosen = fields.peek("chosen");
  if (chosen.is_list() && chosen.as_list().size() > 1) {
    return R"(data.messages_field = "chosen")";
  }
  const auto prompt = fields.first_of({"prompt", "conversations", "messages", "instruction", "question"});
  if (!prompt) {
    return holds_messages(chosen) ? R"(data.messages_field = "chosen")" : R"(data.text_field = "chosen")";
  }
  return fmt::format(R"(data.prompt_field = "{}" and data.completion_field = "chosen")", *prompt);
}

}  // namespace

MainColumns main_columns(const FieldNames& names) {
  MainColumns columns{
      .names = {"text", "prompt", "instruction", "messages", "conversations", "conversation", "chosen"},
      .examples = R"("text", "prompt", "instruction" or "messages")",
      .keys = "data.text_field, or data.prompt_field and data.completion_field"};
  for (const auto& name : {names.text, names.prompt, names.messages}) {
    if (name) {
      columns.names.push_back(lower_case(*name));
    }
  }
  return columns;
}

void check_field_names(const FieldNames& names) {
  std::vector<std::string> keys;
  if (names.text) {
    keys.emplace_back("text");
  }
  if (names.prompt || names.completion) {
    keys.emplace_back(names.prompt ? "prompt" : "completion");
  }
  if (names.messages || names.role || names.content) {
    keys.emplace_back(names.messages ? "messages" : names.role ? "role" : "content");
  }
  if (keys.size() < 2) {
    return;
  }
  throw bad_input(
      "data.{}_field and data.{}_field are both set, but records are documents, pairs or chats, and not "
      "several at once; remove one",
      keys[0], keys[1]);
}

RecordConverter::RecordConverter(const RecordValue& first, FieldNames names, InstructionForm instructions)
    : names_(std::move(names)), instructions_(instructions) {
  const Fields fields(first, "the record");
  if (const std::optional<Schema> schema = schema_of(fields)) {
    first_ = *schema;
    return;
  }
  refuse_preferences(fields, nullptr);
  for (const char* name :
       {"messages", "conversations", "prompt", "completion", "instruction", "output", "text"}) {
    if (fields.peek(name).kind() == RecordValue::Kind::none) {
      throw fields.wrong_type(name, "given");
    }
  }
  throw bad_input(
      R"(the record has no "text", "messages", "conversations", "prompt" and "completion", or "instruction" and )"
      R"("output" (it has {}); set data.text_field for documents, data.prompt_field and data.completion_field for )"
      "pairs, or data.messages_field for chats",
      fields.names());
}

std::optional<RecordConverter::Schema> RecordConverter::schema_of(const Fields& fields) const {
  if (names_.text) {
    return Schema{Form::document, *names_.text};
  }
  if (names_.prompt || names_.completion) {
    return pair_schema(fields, names_.prompt.value_or("prompt"), names_.completion.value_or("completion"));
  }
  if (names_.messages) {
    return Schema{Form::messages, *names_.messages};
  }
  for (const char* name : {"messages", "conversations", "conversation"}) {
    const RecordValue value = fields.peek(name);
    const bool is_list = value.is_list() || (value.is_string() && value.as_string().starts_with('['));
    if (is_list || (name == std::string_view("messages") && has_content(value))) {
      return Schema{Form::messages, name};
    }
  }
  if (names_.role || names_.content) {
    return Schema{Form::messages, "messages"};
  }
  const auto has = [&](std::string_view name) { return fields.peek(name).is_given(); };
  if (has("prompt") && has("completion")) {
    return pair_schema(fields, "prompt", "completion");
  }
  if (const auto answer = fields.first_of({"output", "response"}); answer && has("instruction")) {
    return Schema{Form::instruction, "instruction", *answer};
  }
  if (has("text")) {
    return Schema{Form::document, "text"};
  }
  return std::nullopt;
}

RecordConverter::Schema RecordConverter::pair_schema(const Fields& fields, const std::string& prompt,
                                                     const std::string& completion) const {
  if (holds_messages(fields.peek(prompt)) &&
      (fields.peek(prompt).is_list() || holds_messages(fields.peek(completion)))) {
    return {Form::message_pair, prompt, completion};
  }
  // An input may be in only some of the records.
  const bool has_input = fields.peek("input").is_defined() || fields.peek("context").is_defined();
  const bool is_first = first_.field.empty();
  const bool is_instruction = instructions_ == InstructionForm::chat_even_of_pairs ||
                              (is_first ? prompt == "instruction" && has_input
                                        : prompt == first_.field && first_.form == Form::instruction);
  return {is_instruction ? Form::instruction : Form::pair, prompt, completion};
}

RecordKind RecordConverter::kind_of(const Schema& schema) const {
  if (schema.form == Form::document) {
    return RecordKind::document;
  }
  const bool is_pair = schema.form == Form::pair ||
                       (schema.form == Form::instruction && instructions_ != InstructionForm::chat &&
                        instructions_ != InstructionForm::chat_even_of_pairs);
  return is_pair ? RecordKind::pair : RecordKind::chat;
}

std::string RecordConverter::description() const {
  const std::string field = text::in_quotes(first_.field);
  const std::string both = fmt::format("{} and {}", field, text::in_quotes(first_.answer));
  switch (first_.form) {
    case Form::document:
      return "documents in " + field;
    case Form::pair:
      return "pairs in " + both;
    case Form::instruction:
      return fmt::format("{} in {}, as {}", first_.field == "instruction" ? "Alpaca instructions" : "pairs",
                         both, kind() == RecordKind::chat ? "chats" : "pairs");
    case Form::message_pair:
      return "pairs of messages in " + both;
    default:
      return (first_.field == "conversations" ? "ShareGPT chats in " : "chats in ") + field;
  }
}

std::string RecordConverter::options() const {
  std::vector<std::string> names;
  for (const auto& name :
       {names_.text, names_.prompt, names_.completion, names_.messages, names_.role, names_.content}) {
    names.push_back(name.value_or(""));
  }
  return fmt::format("{} {}", static_cast<int>(instructions_), names);
}

void RecordConverter::refuse_preferences(const Fields& fields, const Schema* schema) const {
  const bool is_chosen =
      schema != nullptr && (names_.text || schema->field == "chosen" || schema->answer == "chosen" ||
                            (names_.messages && fields.peek(schema->field) == fields.peek("chosen")));
  if (!is_chosen && has_content(fields.peek("rejected")) && has_content(fields.peek("chosen"))) {
    throw bad_input(
        R"(the record has "chosen" and "rejected", so it is preference data, which this objective does not use; )"
        R"(set train.objective = "dpo", or to train on the chosen answers alone, set {})",
        keys_for_chosen(fields));
  }
  if (schema == nullptr || schema->form == Form::document || schema->answer == "label") {
    return;
  }
  for (const char* name : {"label", "kto_tag"}) {
    if (!truth_of(fields.peek(name)).has_value()) {
      continue;
    }
    throw bad_input(
        R"(the record has "{}": {}, which accepts or rejects its answer, so it is preference data, which this )"
        "objective does not use; keep only the accepted records, without that field",
        name, to_json(fields.peek(name)));
  }
}

DataRecord RecordConverter::convert_instruction(Fields& fields, const Schema& schema) const {
  std::string prompt = fields.require_text(schema.field, "prompt_field");
  const std::string answer = take_answer(fields, schema.answer);
  const bool is_chat = kind_of(schema) == RecordKind::chat;
  if (schema.field != "instruction" && !is_chat) {
    return {.prompt = prompt, .completion = answer};
  }
  DataRecord record{.chat = take_instruction(fields, std::move(prompt), {schema.field, schema.answer})};
  if (is_chat) {
    ChatMessage& message = record.chat.messages.emplace_back(ChatMessage{"assistant", answer});
    const std::string reasoning = fields.optional_text(fields.first_of({"reasoning_content", "reasoning"}));
    if (!reasoning.empty()) {
      message.fields = {{"reasoning_content", RecordValue::string(reasoning)}};
    }
    add_variables(fields, /*has_bare_functions=*/true, record.chat);
    return record;
  }
  record.prompt = as_lines(std::exchange(record.chat.messages, {}));
  if (instructions_ == InstructionForm::source_and_target || names_.prompt) {
    record.prompt.pop_back();
  }
  record.completion = answer;
  return record;
}

Chat RecordConverter::convert_chat(Fields& fields, const Schema& schema) const {
  Chat chat;
  const bool is_pair = schema.form == Form::message_pair;
  const RecordValue list = fields.require(schema.field, is_pair ? "prompt_field" : "messages_field");
  if (!list.is_list() && !list.is_string()) {
    throw fields.wrong_type(schema.field, "an array", "messages_field");
  }
  add_messages(list, schema.field, names_, chat);
  if (is_pair) {
    for (ChatMessage& message : chat.messages) {
      message.is_trained = false;
    }
    const RecordValue completion = fields.require(schema.answer, "completion_field");
    if (holds_messages(completion) || completion.is_dict()) {
      // It may be the whole conversation.
      Chat rest;
      add_messages(completion, schema.answer, names_, rest);
      const auto is_same = [](const ChatMessage& a, const ChatMessage& b) {
        return a.role == b.role && a.content == b.content;
      };
      const auto [unmatched, first_new] = std::ranges::mismatch(chat.messages, rest.messages, is_same);
      chat.messages.insert(chat.messages.end(),
                           unmatched == chat.messages.end() ? first_new : rest.messages.begin(),
                           rest.messages.end());
    } else {
      chat.messages.push_back({"assistant", take_answer(fields, schema.answer)});
    }
  }
  add_system(fields, chat);
  add_variables(fields, /*has_bare_functions=*/schema.field == "conversations", chat);
  return chat;
}

DataRecord RecordConverter::convert(const RecordValue& value) const {
  Fields fields(value, "the record");
  const Schema schema = schema_of(fields).value_or(first_);
  refuse_preferences(fields, &schema);
  if (kind_of(schema) != kind()) {
    throw bad_input(
        "the record is {} (it has {}), but the first is {}; make each kind a corpus of a [[data.mix]]",
        describe_kind(kind_of(schema)), fields.names(), describe_kind(kind()));
  }
  DataRecord record;
  if (schema.form == Form::document) {
    record.text = fields.require_text(schema.field, "text_field");
  } else if (schema.form == Form::pair || schema.form == Form::instruction) {
    record = convert_instruction(fields, schema);
  } else {
    record.chat = convert_chat(fields, schema);
  }
  for (const auto& [name, field] : fields.left()) {
    if (!names_.text) {
      refuse_if_meaningful(name, field, record, kind());
    }
    record.unused_fields.push_back(name);
  }
  return record;
}

}  // namespace braid::data
