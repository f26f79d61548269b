#include "corpus/records.h"

#include <nlohmann/json.hpp>

#include "corpus/utf8.h"
#include "support/text.h"

namespace braid {
namespace {

using nlohmann::json;

// A field that is read. Its key in the job is `data.NAME_field`.
struct Field {
  const char* usual_name;
  std::optional<std::string> FieldNames::* setting;

  std::string name(const FieldNames& fields) const { return (fields.*setting).value_or(usual_name); }
};

constexpr Field text_field = {"text", &FieldNames::text};
constexpr Field prompt_field = {"prompt", &FieldNames::prompt};
constexpr Field completion_field = {"completion", &FieldNames::completion};
constexpr Field messages_field = {"messages", &FieldNames::messages};
constexpr Field role_field = {"role", &FieldNames::role};
constexpr Field content_field = {"content", &FieldNames::content};

std::vector<Field> fields_of(RecordKind kind) {
  if (kind == RecordKind::document) return {text_field};
  if (kind == RecordKind::pair) return {prompt_field, completion_field};
  return {messages_field, role_field, content_field};
}

TextPlace place_in(const Line& line, size_t offset) {
  return {line.number, 1 + static_cast<int64_t>(text::count_characters(line.text.substr(0, offset)))};
}

Error not_json(const Line& line, size_t offset, std::string_view reason, std::string_view way_out) {
  return bad_input("{}:{}: the line is not valid JSON: {}; {}", line.place(), place_in(line, offset).column,
                   reason, way_out);
}

// The library's message, without its own idea of the place and without its copy of the input.
std::string_view reason_in(std::string_view message) {
  if (const size_t dash = message.find(" - "); dash != std::string_view::npos) {
    message.remove_prefix(dash + 3);
  }
  return message.substr(0, message.find(';'));
}

Error syntax_error(const Line& line, const json::parse_error& error) {
  const size_t offset = std::max<size_t>(error.byte, 1) - 1;
  if (offset >= line.text.size()) {
    return not_json(
        line, offset, "it ends within a record",
        "put each record on one line, as `jq -c .` does, or copy the file again if it is cut short");
  }
  const std::string_view rest = line.text.substr(offset);
  if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
    return not_json(line, offset, "JSON has no NaN or Infinity", "write null instead");
  }
  return not_json(line, offset, reason_in(error.what()),
                  R"(correct or remove it, or set data.format = "text" if this is plain text)");
}

std::string type_of(const json& value) {
  if (value.is_null()) return "null";
  return fmt::format("{} {}", value.is_structured() ? "an" : "a", value.type_name());
}

json parse_object(const Line& line) {
  if (const size_t valid = valid_utf8_length(line.text); valid < line.text.size()) {
    throw invalid_utf8(line.path, place_in(line, valid), line.text[valid]);
  }
  // The library takes one for the end of its input.
  if (const size_t nul = line.text.find('\0'); nul != std::string_view::npos) {
    throw not_json(line, nul, "it has a NUL byte", "copy or make the file again");
  }
  json value;
  try {
    value = json::parse(line.text);
  } catch (const json::parse_error& error) {
    throw syntax_error(line, error);
  } catch (const json::out_of_range&) {
    throw bad_input("{}: the line has a number that is too large; correct or remove it", line.place());
  }
  if (value.is_object()) return value;
  throw bad_input(
      R"({}:1: the line is {}, but a record is an object, such as {{"text": "..."}}; make it one)",
      line.place(), type_of(value));
}

std::string list_of_fields(const json& object) {
  constexpr size_t most_fields = 12;
  constexpr size_t most_letters = 40;
  std::string list;
  size_t count = 0;
  for (const auto& field : object.items()) {
    if (++count > most_fields) return list + ", and more";
    const json name = field.key().substr(0, most_letters);
    list += (count > 1 ? ", " : "") + name.dump(-1, ' ', false, json::error_handler_t::replace);
  }
  return count > 0 ? list : "none";
}

// A record, or one of its messages.
struct Object {
  const json& value;
  const Line& line;
  const FieldNames& fields;
  size_t message = 0;  ///< From 1.

  std::string subject() const { return message == 0 ? "the record" : fmt::format("message {}", message); }

  const json& member(const Field& field, json::value_t type) const {
    const std::string name = field.name(fields);
    const auto found = value.find(name);
    if (found == value.end()) {
      throw bad_input(R"({}: {} has no field "{}" (it has {}); set data.{}_field, or correct the line)",
                      line.place(), subject(), name, list_of_fields(value), field.usual_name);
    }
    if (found->type() == type) return *found;
    throw bad_input(
        R"({}: "{}" of {} is {}, but must be {}; correct or remove the line, or set data.{}_field)",
        line.place(), name, subject(), type_of(*found), type_of(json(type)), field.usual_name);
  }

  std::string string(const Field& field) const { return member(field, json::value_t::string); }
};

std::vector<ChatMessage> messages_in(const Object& record) {
  std::vector<ChatMessage> messages;
  for (const json& value : record.member(messages_field, json::value_t::array)) {
    const Object message{value, record.line, record.fields, messages.size() + 1};
    if (!value.is_object()) {
      throw bad_input(
          "{}: {} is {}, but must be an object with a role and a content; correct or remove the line",
          record.line.place(), message.subject(), type_of(value));
    }
    std::string role = message.string(role_field);
    const std::string plain = plain_name(role);
    if (plain == "system") role = plain;
    if (plain == "user" || plain == "human") role = "user";
    if (plain == "assistant" || plain == "gpt") role = "assistant";
    messages.push_back({std::move(role), message.string(content_field)});
  }
  return messages;
}

}  // namespace

std::optional<RecordKind> kind_named_by(const FieldNames& fields) {
  std::optional<RecordKind> named;
  std::string_view named_by;
  for (const RecordKind kind : {RecordKind::document, RecordKind::pair, RecordKind::chat}) {
    for (const Field& field : fields_of(kind)) {
      if (!(fields.*field.setting)) continue;
      if (named && named != kind) {
        throw bad_input(
            "data.{}_field and data.{}_field are both set, but records are documents, pairs or chats, and "
            "not several at once; remove one",
            named_by, field.usual_name);
      }
      named = kind;
      named_by = field.usual_name;
    }
  }
  return named;
}

RecordKind kind_of(const Line& line) {
  const json record = parse_object(line);
  if (record.contains("messages")) return RecordKind::chat;
  if (record.contains("prompt") && record.contains("completion")) return RecordKind::pair;
  if (record.contains("text")) return RecordKind::document;
  const char* way_out =
      record.contains("conversations")
          ? R"(for ShareGPT's form, set data.messages_field = "conversations", data.role_field = "from" and )"
            R"(data.content_field = "value")"
          : "set data.text_field for documents, data.prompt_field and data.completion_field for pairs, or "
            "data.messages_field for chats";
  throw bad_input(R"({}: the record has no "text", "prompt" and "completion", or "messages" (it has {}); {})",
                  line.place(), list_of_fields(record), way_out);
}

std::vector<std::string> field_names(RecordKind kind, const FieldNames& fields) {
  std::vector<std::string> names;
  for (const Field& field : fields_of(kind)) names.push_back(field.name(fields));
  return names;
}

JsonRecord parse_record(const Line& line, RecordKind kind, const FieldNames& fields) {
  const json value = parse_object(line);
  const Object record{value, line, fields};
  if (kind == RecordKind::document) return {.text = record.string(text_field)};
  if (kind == RecordKind::chat) return {.messages = messages_in(record)};
  return {.prompt = record.string(prompt_field), .completion = record.string(completion_field)};
}

}  // namespace braid
