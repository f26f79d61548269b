#include "data/readers/records/schemas.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/readers/records/messages.h"
#include "support/text.h"

namespace braid::data {
namespace {

const char* describe_kind(RecordKind kind) {
  if (kind == RecordKind::document) {
    return "a document";
  }
  return kind == RecordKind::pair ? "a pair" : "a chat";
}

// A table's cells are text, and pandas writes a column that has a gap as floats.
std::optional<bool> truth_of(const RecordValue& value) {
  const std::string text = value.is_number() || value.is_string() ? lower_case(to_text(value)) : "";
  if (text == "true" || text == "1" || text == "1.0") {
    return true;
  }
  return text == "false" || text == "0" || text == "0.0" ? std::optional(false) : std::nullopt;
}

// An answer to a sum is often stored as a number.
std::string take_answer(Fields& fields, const std::string& name) {
  if (fields.peek(name).kind() == RecordValue::Kind::integer) {
    return to_text(fields.take(name));
  }
  return fields.require_text(name, "completion_field");
}

std::string take_system(Fields& fields) {
  return fields.optional_text(fields.first_of({"system", "system_prompt"}));
}

void add_system(const std::string& system, Chat& chat) {
  std::vector<ChatMessage>& messages = chat.messages;
  if (system.empty()) {
    return;
  }
  if (messages.empty() || messages.front().role != "system") {
    messages.insert(messages.begin(), {"system", system});
  } else if (messages.front().content != system) {
    throw bad_input(R"(the record has "system", and also another system message; remove one)");
  }
}

void add_history(Fields& fields, Chat& chat) {
  const RecordValue history = fields.take("history");
  if (!has_content(history)) {
    return;
  }
  const RecordValue exchanges = structured(history, R"("history")");
  const auto is_exchange = [](const RecordValue& each) {
    return each.is_list() && each.as_list().size() == 2 &&
           std::ranges::all_of(each.as_list(), &RecordValue::is_string);
  };
  if (!exchanges.is_list() || !std::ranges::all_of(exchanges.as_list(), is_exchange)) {
    throw fields.wrong_type("history", "an array of [instruction, answer] pairs");
  }
  for (const RecordValue& exchange : exchanges.as_list()) {
    chat.messages.push_back({"user", exchange.as_list()[0].as_string()});
    chat.messages.push_back({"assistant", exchange.as_list()[1].as_string()});
  }
}

void add_variables(Fields& fields, bool has_bare_functions, Chat& chat) {
  const std::string name = fields.first_of({"tools", "functions"}).value_or("tools");
  const RecordValue tools = tools_from(fields.take(name), has_bare_functions || name == "functions");
  if (tools.is_defined()) {
    chat.variables.emplace_back("tools", tools);
  }
  if (const RecordValue documents = fields.take("documents"); has_content(documents)) {
    chat.variables.emplace_back("documents", structured(documents, R"("documents")"));
  }
  const RecordValue given = fields.take("chat_template_kwargs");
  if (!has_content(given)) {
    return;
  }
  const RecordValue options = structured(given, R"("chat_template_kwargs")");
  if (!options.is_dict()) {
    throw fields.wrong_type("chat_template_kwargs", "an object");
  }
  for (const auto& option : options.as_members()) {
    chat.variables.push_back(option);
  }
}

// Whether a record is about something that its example lacks, if it has this field as well.
bool changes_meaning(const std::string& name, const RecordValue& value, const DataRecord& record,
                     RecordKind kind) {
  const auto is_among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name) > 0;
  };
  if (is_among({"system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs", "input",
                "context"})) {
    // A prompt may have been made from the other fields, and a chat often keeps those that it was made from.
    if (kind == RecordKind::chat) {
      return !is_among({"input", "context"});
    }
    return !value.is_string() || record.prompt.find(value.as_string()) == std::string::npos;
  }
  const std::vector<ChatMessage>& messages = record.chat.messages;
  if (kind != RecordKind::chat || messages.empty()) {
    return false;
  }
  if (is_among({"prompt", "conversations", "messages", "instruction", "question"})) {
    return std::ranges::count(messages, "user", &ChatMessage::role) == 0;
  }
  return is_among({"completion", "output", "response", "answer"}) && messages.back().role != "assistant";
}

void refuse_if_meaningful(const std::string& field, const RecordValue& value, const DataRecord& record,
                          RecordKind kind) {
  const std::string name = lower_case(trimmed(field));
  if (!has_content(value) || value == RecordValue::string("[]")) {
    return;
  }
  constexpr std::array media = {"image", "images", "audio", "audios", "video", "videos"};
  if (std::ranges::count(media, name) > 0) {
    throw bad_input(R"(the record has "{}", but Braid trains on text alone; remove that field{})", field,
                    kind == RecordKind::document ? ", or set data.text_field" : "");
  }
  if (kind == RecordKind::document) {
    return;
  }
  if (name == "weight" && truth_of(value) != true) {
    throw bad_input(
        R"(the record has a "weight" of its own, but only a message can, of 0 or 1; remove that field)");
  }
  if (!changes_meaning(name, value, record, kind)) {
    return;
  }
  throw bad_input(
      R"(the record has "{}", which {} would leave out; {}, or remove that field)", field,
      kind == RecordKind::pair ? "the pair" : "its messages",
      kind == RecordKind::pair
          ? R"(set data.chat_template = "tokenizer" to make it a chat)"
          : "put it among them, or name both halves in data.prompt_field and data.completion_field");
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

bool is_main_field(std::string_view name, const FieldNames& fields) {
  const std::string plain = lower_case(trimmed(name));
  const auto is_named = [&](const std::optional<std::string>& field) {
    return field && lower_case(*field) == plain;
  };
  constexpr std::array usual = {"text",          "prompt",       "instruction", "messages",
                                "conversations", "conversation", "chosen"};
  return std::ranges::count(usual, plain) > 0 || is_named(fields.text) || is_named(fields.prompt) ||
         is_named(fields.messages);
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
        "to train on the chosen answers alone, set {}",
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
  for (const char* name : {"input", "context"}) {
    const std::string input = name == schema.field || name == schema.answer ? "" : fields.optional_text(name);
    if (!input.empty()) {
      prompt += (prompt.empty() ? "" : "\n") + input;
    }
  }

  DataRecord record;
  add_history(fields, record.chat);
  add_system(take_system(fields), record.chat);
  record.chat.messages.push_back({"user", prompt});
  if (is_chat) {
    ChatMessage& message = record.chat.messages.emplace_back(ChatMessage{"assistant", answer});
    const std::string reasoning = fields.optional_text(fields.first_of({"reasoning_content", "reasoning"}));
    if (!reasoning.empty()) {
      message.fields = {{"reasoning_content", RecordValue::string(reasoning)}};
    }
    add_variables(fields, /*has_bare_functions=*/true, record.chat);
    return record;
  }
  for (const ChatMessage& message : std::exchange(record.chat.messages, {})) {
    record.prompt += message.content.value_or("") + "\n";
  }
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
  add_system(take_system(fields), chat);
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
