#include "data/readers/records/side_fields.h"

#include <algorithm>

#include "data/readers/records/messages.h"
#include "support/text.h"

namespace braid::data {
namespace {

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

}  // namespace

// A table's cells are text, and pandas writes a column that has a gap as floats.
std::optional<bool> truth_of(const RecordValue& value) {
  const std::string text = value.is_number() || value.is_string() ? lower_case(to_text(value)) : "";
  if (text == "true" || text == "1" || text == "1.0") {
    return true;
  }
  return text == "false" || text == "0" || text == "0.0" ? std::optional(false) : std::nullopt;
}

// An answer to a sum is often stored as a number.
std::string take_answer(Fields& fields, const std::string& name, std::string_view key) {
  if (fields.peek(name).kind() == RecordValue::Kind::integer) {
    return to_text(fields.take(name));
  }
  return fields.require_text(name, key);
}

void add_system(Fields& fields, Chat& chat) {
  const std::string system = fields.optional_text(fields.first_of({"system", "system_prompt"}));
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

Chat take_instruction(Fields& fields, std::string instruction, std::initializer_list<std::string_view> used) {
  for (const char* name : {"input", "context"}) {
    const std::string input = std::ranges::count(used, name) > 0 ? "" : fields.optional_text(name);
    if (!input.empty()) {
      instruction += (instruction.empty() ? "" : "\n") + input;
    }
  }
  Chat chat;
  add_history(fields, chat);
  add_system(fields, chat);
  chat.messages.push_back({"user", std::move(instruction)});
  return chat;
}

std::string as_lines(const std::vector<ChatMessage>& messages) {
  std::string text;
  for (const ChatMessage& message : messages) {
    text += message.content.value_or("") + "\n";
  }
  return text;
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

}  // namespace braid::data
